"""Does smaller optimizer state cost accuracy? A character-level transformer, once in each mode.

The text is Python's own help topics. Every run has the same start and the same batches, and widens
its weights to float32 for the forward pass, so only the stored precision differs.
"""

from typing import Any

import torch
from tiny_language_model import Transformer, batches, loss_of

import twinstep.torch as ts

STEPS, REPORT_EVERY, LR = 400, 100, 2e-4
COMPACT = {"moment_dtype": "bfloat16"}
MODES: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16, master": {},
    "bfloat16, remainder": {"master_weights": "remainder"},
    "bfloat16, remainder, bf16 moments": {"master_weights": "remainder", **COMPACT},
    "bfloat16, stochastic, bf16 moments": {"master_weights": "stochastic", **COMPACT},
    "bfloat16, stochastic, 8-bit moments": {"master_weights": "stochastic", "moment_dtype": "int8"},
    "bfloat16, no master": {"master_weights": False},
}


def train(dtype: torch.dtype, options: dict[str, Any]) -> list[float]:
    """The mean training loss of each stretch of steps."""
    torch.manual_seed(0)
    model = Transformer().bfloat16().to(dtype)
    clip = ts.ClipGradByGlobalNorm(1.0)
    optimizer = ts.FusedAdamW(model.parameters(), LR, grad_clip=clip, **options)
    losses = []
    for batch in batches(STEPS):
        wide = {name: param.float() for name, param in model.named_parameters()}
        loss = loss_of(torch.func.functional_call(model, wide, batch[:, :-1]), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses).view(-1, REPORT_EVERY).mean(1).tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(
        f"{'mean loss up to step':36}",
        *(f"{n + REPORT_EVERY:6}" for n in range(0, STEPS, REPORT_EVERY)),
    )
    for name, options in MODES.items():
        curve = train(getattr(torch, name.partition(",")[0]), options)
        print(f"{name:36}", *(f"{loss:6.3f}" for loss in curve), flush=True)
