"""What `patch()` puts in place of torch's classes."""

from functools import partial

from twinstep.core.swap.stand_in import clip_or_stock
from twinstep.torch import clip
from twinstep.torch.framework import FRAMEWORK
from twinstep.torch.swap.optimizers import SGD, Adam, AdamW
from twinstep.torch.swap.scalers import CudaGradScaler, GradScaler

STAND_INS = {
    "optim.Adam": Adam,
    "optim.AdamW": AdamW,
    "optim.SGD": SGD,
    "amp.GradScaler": GradScaler,
    "cuda.amp.GradScaler": CudaGradScaler,
}
clip_grad_norm_ = partial(clip_or_stock, FRAMEWORK, clip.clip_grad_norm_)
