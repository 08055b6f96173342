"""What `help()` says of our arguments. Each is explained once, for every name that takes it."""

import inspect
import re
from typing import Any

_HEADING = "Arguments (without those that it shares with a stock class or function):"

# In these texts an entry starts at the margin with its keyword, and its other lines are indented.
_MUON = """
ns_coefficients: The three numbers of the Newton-Schulz iteration, or a list with three for each
    iteration, of which the last repeat. They may not take a singular value above 3.
ns_steps: The count of iterations, from 0 to 99. The default is 5.
adjust_lr_fn: Multiplies each matrix's rate. None or "original" takes sqrt(max(1, out / in)).
    "match_rms_adamw" takes 0.2 * sqrt(max(out, in)), so that AdamW's rate suits it.
products: "exact" (the default) rounds the operands so that every product has the same bits on
    every device. "fast" promises no bits, and a matrix with a side above 2**20 needs it.
output_axis: The axis of a parameter that holds its outputs; all others are inputs. None (the
    default) reads a matrix as the framework's Linear holds it. A convolution needs 0, and GPT-2's
    Conv1D needs 1. A group may have its own.
split: Cuts a parameter along its outputs into matrices that are orthogonalized apart, as for a
    fused QKV projection. It is a count of equal parts, their sizes, or None (the default). A
    group may have its own.
stacked: With True the first axis counts matrices, as with stacked experts. The default is False.
    A group may have its own.
sharding: Muon refuses it, since it needs whole matrices. Use FSDP2 or plain data parallelism.
step_in_backward: Muon refuses True, since it needs all gradients before any update.
lr_ratio: A function from a parameter to a factor on its rate, as in Paddle's AdamW.
apply_decay_param_fun: A function that says by a parameter's name whether it decays, as in Paddle's
    AdamW.
multi_precision: Paddle's spelling of `master_weights=True` or `False`.
name: The optimizer's name, as in Paddle's own optimizers.
"""

_COMBINED = """
optimizers: The members, which keep their own rates and options. A member may have no `grad_clip`,
    `skip_spikes`, `sharding` or `step_in_backward`, may share no parameter with another, and may
    need no closure. With a member that is not ours, a step waits once for a GPU.
"""

_STEP = """
grad_clip: None (the default), a clip, or a number that is the limit of a ClipGradByGlobalNorm.
    ClipGradByGlobalNorm, ClipGradByNorm and ClipGradByAdaptiveNorm are folded into the step, so
    the gradients are not written. Any other clip is called as it is, on unscaled gradients; in
    torch it is a function that clips a list of parameters in place. A parameter whose
    `need_clip` is False is left out of our clips. A step with a clip is skipped if a gradient is
    not finite.
skip_spikes: None (the default), or a SpikeRule, which skips a step whose gradient norm before
    clipping is far above the recent ones.
"""

_OPTIMIZER = """
master_weights: How small updates add up in 16-bit weights. True (the default) keeps a float32
    copy, of 4 bytes a parameter, and False keeps none. "remainder" keeps the same copy in the 2
    bytes that bfloat16 lacks. "stochastic" keeps none, and rounds up or down at random, without
    bias. Under those two a float16 weight keeps a float32 copy. Paddle's `multi_precision` is
    another spelling of True and False. A group may have its own, as it may its own `grad_clip`.
moment_dtype: How the moments are stored, SGD's momentum included. "float32" is the default,
    "bfloat16" halves them, and "int8" nearly quarters them, for about 5% of noise in each update.
    Both round stochastically. Float64 weights keep float64 moments. A group may have its own.
offload_state: With True, moments and masters live in pinned host memory, and the bus sets the
    speed of the step. It has no effect on weights on a CPU. The default is False.
step_in_backward: With True, gradients are applied and freed during backward, and `step` closes the
    iteration. Each tensor is skipped alone, and the only clip is ClipGradByNorm. It refuses
    gradient accumulation, several ranks, the stock scaler, `skip_spikes`, `capturable` and
    `skip_nonfinite=False`. The default is False.
lazy_mode: With True, a sparse gradient moves only its own rows, and the other rows keep their
    weights and moments. Such a gradient needs a contiguous weight, and is refused with
    `moment_dtype="int8"`. The default is False. A group may have its own.
skip_nonfinite: Whether a step measures the gradients, and is skipped if one is not finite. None
    (the default) means that it does with a clip, a scaler or `skip_spikes`. False is refused with
    any of those.
capturable: With True, a CUDA graph can capture the step, after one eager step. It holds for all
    groups, and in torch `lr` becomes a tensor. After changing a setting, call
    `sync_hyperparameters()` before the next replay. The default is False.
seed: The seed of stochastic rounding, from 0 (the default) to 2**63 - 1. It is saved with the
    state.
sharding: None (the default), or a Sharding, which averages the gradients over the ranks and
    splits them and the state (ZeRO-2). It takes the place of the data-parallel wrapper, and
    refuses DTensors, sparse gradients, the stock scaler and a clip that is not folded in.
maximize: With True the step climbs the gradient, as in torch's optimizers.
decoupled_weight_decay: With True the decay is AdamW's, as in `torch.optim.Adam`.
foreach: It is accepted, and has no effect.
fused: It is accepted, and has no effect.
differentiable: True is refused, since autograd cannot see into the fused step.
"""

_RANKS = """
process_group: Ranks that each hold different parameters, such as a pipeline's stages. They share
    one norm and skip together, so all of them must make the call. The default, None, suits one
    process, data parallelism and DTensors.
"""

_SHARDING = """
adam_w_mode: With True (the default) the decay is AdamW's, and with False it is an L2 term.
process_group: The data-parallel ranks. The default, None, means all ranks.
distributed_process_group: With `redundant_process_group`, it lays a grid over `process_group`. The
    state is split over this group. By default it is split over all of `process_group`.
redundant_process_group: The ranks that repeat this rank's part of the state. By default none do.
bucket_cap_mb: The size of a bucket of gradients, 25 MB by default. A larger parameter is a bucket
    by itself.
overlap_grad_sync: True (the default) reduces each bucket while backward runs. False reduces only
    in `step`, which gradients that come from several CUDA streams need.
overlap_param_sync: True gathers the weights during the next forward pass. It needs `model`, and is
    refused with `capturable`. The default is False.
average_grad_sync: True (the default) takes the mean of the ranks' gradients, and False their sum.
grad_sync_dtype: The dtype in which gradients are reduced. The default is float32, and float64
    parameters always use float64.
param_sync_dtype: The dtype in which weights are gathered, by default their own. A 16-bit dtype
    halves the gather of float32 weights. The model then sees rounded weights, and the optimizer
    keeps exact masters.
model: The model whose layers wait for their weights under `overlap_param_sync`. It must run on one
    stream.
"""

_SCALER = """
hysteresis: The count of credits, 1 by default. Each overflow skips the step and spends one, and
    the scale backs off when none is left. Paddle's `decr_every_n_nan_or_inf=N` means
    `hysteresis=N, refill="backoff"`.
refill: When the credits come back. "clean" (the default) is on any clean step, as in apex.
    "growth" is only when the scale grows, as in Megatron. "backoff" is on a clean step and after
    each back-off, as in Paddle.
min_scale: The floor of the scale, 2**-14 by default. The scaler warns once if gradients overflow
    there.
max_scale: The ceiling of the scale. The default, None, sets none.
"""

_CLIP = """
clip_norm: The limit of the L2 norm. Infinity sets none.
eps: It is added to the norm. The default, 0, gives Paddle's factor, and 1e-6 gives torch's.
auto_skip_clip: It has no effect. Gradients whose norm is not finite are always left alone.
ratio: How far a tensor's norm may rise above its running norm r. It is at least 1, and 1.04 by
    default. The clip works only as the `grad_clip` of one of our optimizers, whose state holds r.
beta: How slowly r fades, from 0 to 1, and 0.99 by default. With c as the clipped norm, r becomes
    max(c, beta * r + (1 - beta) * c).
warmup_steps: For this many of a tensor's steps, 100 by default, only `clip_norm` limits it. A step
    in which it has no gradient, or a zero one, does not count.
norm_type: The order of the norm, 2 by default. It is any number above 0, or infinity.
per_tensor: With True the result has one norm for each parameter, in order. The default is False.
"""

_SPIKES = """
window: How many of the latest norms count, from 2 to 65,536, and 128 by default. A spike enters as
    at most twice the threshold, so a lasting rise does not stop training.
sigmas: How many deviations above the mean make a spike, 6 by default. The deviation is taken to be
    at least 1% of the mean.
"""

_EMA = """
model: A model, or some of its `named_parameters()`, such as LoRA's.
decay: A number, 0.999 by default, or a function of the count of updates so far, which starts at 0.
optimizer: None (the default), or one of ours. The average then comes from its masters, and
    `update()` counts only if it has taken a step since the last one. `sharding` needs it.
debias: With False (the default) the first update is a copy of the weights, which then fades by the
    decay. With True it counts for no more than any other update.
"""

_SAVE = """
ema: None (the default), or a WeightEMA, whose average is saved too.
"""

_LOAD = """
ema: A WeightEMA, which gets the file's average. With None (the default) a file that has an average
    gives a warning, and False leaves it out quietly.
settings: With True (the default) the optimizer gets the file's rates and other settings, and in
    Paddle its schedule's state. With False it keeps its own, as for fine-tuning.
rename: A dict or a function that maps the file's names to the model's. It comes first, so the
    arguments below use the new names.
transpose: A list of the model's matrices that the file holds transposed, or a dict of True or False
    by name. Linear weights need no mention.
split: `{"qkv": ["q", "k", "v"]}` cuts the file's `qkv` into these tensors of the model.
merge: `{"qkv": ["q", "k", "v"]}` joins these tensors of the file into the model's `qkv`.
reshape: A list of tensors that take the model's shape, in row-major order. Or a dict that gives
    each a shape, or a function that rearranges a NumPy array of the file's shape. It applies
    before a split and after a merge.
"""

_PATCH = """
moment_dtype: "float32", "bfloat16" or "int8", as for our optimizers. None (the default) keeps the
    moments as stock has them.
master_weights: True, False, "remainder" or "stochastic", as for our optimizers. None (the default)
    keeps masters only where stock has them.
skip_spikes: A SpikeRule, or True for the default one. None (the default) skips no spike.
fuse: With True (the default) the clip of the Hugging Face Trainer or of Lightning moves into the
    step, if no other code could see that. With False it stays a pass of its own.
"""

_RECIPE = """
margin: Scales are divided by 2**margin, to leave headroom. It is from 0 (the default) to 126.
fp8_format: "hybrid" (the default) or "e4m3". Paddle's FP8 products take only "e4m3".
amax_history_len: How many of a quantizer's steps count, 1,024 by default.
amax_compute_algo: "max" (the default) takes the largest amax of those steps, and "most_recent" the
    last.
reduce_amax: With True (the default) each step's amax is taken over all ranks.
"""

_FP8 = """
recipe: A DelayedScaling. None (the default) means one with its own defaults.
fp8_format: "e4m3" (the default), or "e5m2", which has more range and less precision.
device: The device of the scale and the history. None means the framework's default.
filter: A function of a layer's name and the layer, which says whether to convert it. None (the
    default) converts all.
min_width: Leaves out the layers that cannot gain. Start from 1024 in torch and 2048 in Paddle.
    None (the default) leaves out none.
process_group: The ranks over which `reduce_amax` takes the maximum. The default, None, means all.
"""

_RULE = (_STEP, _OPTIMIZER, _RANKS)
# The texts of each public name. Of two entries for one keyword, it gets the first.
_TEXTS = {
    **dict.fromkeys(("FusedAdam", "FusedAdamW", "FusedSGD", "FusedMomentum", "FusedLion"), _RULE),
    "FusedMuon": (_MUON, *_RULE),
    "DistributedFusedAdam": (_SHARDING, *_RULE),
    "CombinedOptimizer": (_COMBINED, _STEP, _RANKS),
    "Sharding": (_SHARDING,),
    "GradScaler": (_SCALER, _RANKS),
    **dict.fromkeys(("ClipGradByGlobalNorm", "clip_grad_norm_", "grad_norm"), (_CLIP, _RANKS)),
    **dict.fromkeys(("ClipGradByNorm", "ClipGradByAdaptiveNorm"), (_CLIP,)),
    "SpikeRule": (_SPIKES,),
    "WeightEMA": (_EMA,),
    "save_checkpoint": (_SAVE,),
    "load_checkpoint": (_LOAD,),
    "patch": (_PATCH, _OPTIMIZER),
    "DelayedScaling": (_RECIPE,),
    **dict.fromkeys(("Linear", "Quantizer", "convert", "update_scales"), (_FP8,)),
}


def explain(namespace: dict[str, Any]) -> None:
    """Appends to the docstring of each public name of a module the entries of its arguments."""
    for name in _TEXTS.keys() & namespace["__all__"]:
        public = namespace[name]
        documented = getattr(public, "__func__", public)  # Some functions are bound methods.
        # `python -OO` drops docstrings, and the two frameworks share some of these objects.
        if documented.__doc__ is None or _HEADING in documented.__doc__:
            continue
        entries: dict[str, str] = {}
        for text in _TEXTS[name]:
            for entry in re.split(r"\n(?=\S)", text.strip()):
                entries.setdefault(entry.partition(":")[0], entry)
        taken = [entries[key] for key in inspect.signature(public).parameters if key in entries]
        documented.__doc__ = "\n\n".join([inspect.cleandoc(documented.__doc__), _HEADING, *taken])
