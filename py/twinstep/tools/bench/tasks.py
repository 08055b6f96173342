"""Who takes part in each table. In each framework, ours comes first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from twinstep import instruction_sets
from twinstep.tools.bench import contenders, peers
from twinstep.tools.bench.contenders import (
    ADAMW,
    LIMIT,
    LION,
    MOMENTUM,
    SGD,
    Contender,
    Params,
    Rule,
    Step,
)
from twinstep.tools.drivers import Driver


def our_step(d: Driver, rule: Rule = ADAMW) -> Contender:
    return Contender(f"twinstep.{d.name}", d, partial(contenders.ours, rule=rule), moved=rule.moved)


def stock_step(d: Driver, rule: Rule = ADAMW) -> Contender:
    """The fastest way that the framework documents."""
    if d.name == "torch":
        make = partial(contenders.torch_recipe, rule=rule, fused=True)
        return Contender("torch fused=True recipe", d, make)
    make = partial(contenders.paddle_stock, rule=rule)
    return Contender(f"Paddle {rule.kind} with its clip", d, make, scaled=False)


def _replayed(contender: Contender) -> Contender:
    make = partial(contender.make, capturable=True)  # type: ignore[call-arg]
    return replace(contender, name=f"{contender.name}, replayed", make=make, replayed=True)


def _torch_steps(d: Driver, rule: Rule) -> Iterator[Contender]:
    if d.device != "cpu":
        yield _replayed(our_step(d, rule))
    if rule is LION:
        yield Contender("torch multi-tensor operations", d, contenders.torch_lion, scaled=False)
        return
    yield stock_step(d, rule)
    yield (tuned := Contender("torch hand-tuned", d, partial(contenders.torch_tuned, rule=rule)))
    if rule is ADAMW:
        if d.device != "cpu":
            yield _replayed(tuned)
        yield Contender("torch default recipe", d, contenders.torch_recipe)


def _paddle_steps(d: Driver, rule: Rule) -> Iterator[Contender]:
    if d.device == "cpu":
        yield replace(our_step(d, rule), name="twinstep.paddle, 1 thread", threads=1)
    if rule is not LION:
        yield stock_step(d, rule)
    if rule in (ADAMW, MOMENTUM):
        make = partial(contenders.paddle_stock, rule=rule, multi_tensor=True)
        kind = "Adam" if rule is ADAMW else rule.kind
        yield Contender(f"Paddle multi-tensor {kind}", d, make, scaled=False)


def whole_step(d: Driver, rule: Rule = ADAMW) -> Iterator[Contender]:
    """Unscale, overflow check, norm, clip, the rule and the scale update, in float32."""
    yield our_step(d, rule)
    yield from (_torch_steps if d.name == "torch" else _paddle_steps)(d, rule)
    yield from peers.whole_step(d, rule)


_REMAINDER, _STOCHASTIC = {"master_weights": "remainder"}, {"master_weights": "stochastic"}
_BFLOAT16, _INT8 = {"moment_dtype": "bfloat16"}, {"moment_dtype": "int8"}
# The weights' dtype, the rest of the name, the bytes of state for each parameter, and the options.
_MODES: list[tuple[str, str, float, dict[str, Any]]] = [
    ("float16", "", 12, {}),
    ("bfloat16", "", 12, {}),
    ("bfloat16", ", remainder", 10, _REMAINDER),
    ("bfloat16", ", remainder, bf16 moments", 6, _REMAINDER | _BFLOAT16),
    ("bfloat16", ", stochastic, bf16 moments", 4, _STOCHASTIC | _BFLOAT16),
    ("bfloat16", ", remainder, 8-bit moments", 4.125, _REMAINDER | _INT8),
    ("bfloat16", ", stochastic, 8-bit moments", 2.125, _STOCHASTIC | _INT8),
]


def _our_16_bit_steps(d: Driver) -> Iterator[Contender]:
    for dtype, label, state, options in _MODES:
        name, make = f"twinstep.{d.name} {dtype}{label}", partial(contenders.ours, **options)
        # Gradients are read twice, and weights and state are read and written.
        yield Contender(name, d, make, dtype=dtype, moved=8 + 2 * state)


def offloaded(d: Driver) -> Iterator[Contender]:
    """Each mode with its state in pinned host memory. Its floor is the bus's."""
    for contender in _our_16_bit_steps(d) if d.device != "cpu" else ():
        make = partial(contender.make, offload_state=True)  # type: ignore[call-arg]
        yield replace(contender, make=make, moved=contender.moved - 8)


def sixteen_bit(d: Driver) -> Iterator[Contender]:
    """The whole step with 16-bit weights and gradients."""
    yield from _our_16_bit_steps(d)
    if d.name == "torch":
        yield replace(stock_step(d), name="torch fused=True recipe, float32")
    yield from peers.whole_step(d, ADAMW, "bfloat16")


def each_instruction_set(d: Driver) -> Iterator[Contender]:
    """The whole step in float32, with bfloat16 weights, and with the compact state."""
    _, bfloat16, _, compact, _, packed, _ = _our_16_bit_steps(d)
    for contender in (our_step(d), bfloat16, compact, packed):
        for name in instruction_sets():
            yield replace(contender, name=f"{contender.name}, {name}", instruction_set=name)


def guards(d: Driver) -> Iterator[Contender]:
    """The whole step with each guard against spikes. Each is past its warm-up when it is timed."""
    yield (plain := our_step(d))
    options = {
        "skip_spikes": {"skip_spikes": d.ts.SpikeRule(window=4)},
        "ClipGradByNorm": {"grad_clip": d.ts.ClipGradByNorm(LIMIT)},
        "ClipGradByAdaptiveNorm": {"grad_clip": d.ts.ClipGradByAdaptiveNorm(LIMIT, warmup_steps=2)},
    }
    for name, own in options.items():
        yield replace(plain, name=f"{plain.name}, {name}", make=partial(contenders.ours, **own))
    yield replace(plain, name=f"{plain.name}, CombinedOptimizer", make=contenders.ours_combined)


def adam_alone(d: Driver) -> Iterator[Contender]:
    """AdamW with no scaler and no clip."""

    def make(d: Driver, params: Params, **options: Any) -> Step:
        return d.optimizer(params, **ADAMW.settings, **options).step

    yield Contender(f"twinstep.{d.name}", d, make, scaled=False, moved=28)
    if d.name == "torch":
        yield Contender("torch fused=True", d, partial(make, stock=True, fused=True), scaled=False)
    else:
        yield Contender("Paddle AdamW", d, partial(make, stock=True), scaled=False)
    yield from peers.adam_alone(d)


def clip_alone(d: Driver) -> Iterator[Contender]:
    """clip_grad_norm_, with a norm above the limit."""

    def ours(d: Driver, params: Params) -> Step:
        return partial(d.ts.clip_grad_norm_, params, LIMIT)

    def stock(d: Driver, params: Params) -> Step:
        return partial(d.lib.nn.utils.clip_grad_norm_, params, LIMIT)

    yield Contender(f"twinstep.{d.name}", d, ours, scaled=False, moved=12)
    yield Contender(f"{d.name} clip_grad_norm_", d, stock, scaled=False)


@dataclass(frozen=True)
class Task:
    """A comparison that can be made on any shapes."""

    contenders: Callable[[Driver], Iterator[Contender]]
    rule: Rule = ADAMW  # whose memory floor is timed beside them
    in_every_framework: bool = True
    crosses_bus: bool = False  # so that its floor is a copy to and from the host
    writes_gradients: bool = False  # so that they, and not the weights, show what was computed


TASKS = {
    "step": Task(whole_step),
    "sgd": Task(partial(whole_step, rule=SGD), SGD),
    "momentum": Task(partial(whole_step, rule=MOMENTUM), MOMENTUM),
    "lion": Task(partial(whole_step, rule=LION), LION),
    "16-bit": Task(sixteen_bit, in_every_framework=False),
    "offload": Task(offloaded, in_every_framework=False, crosses_bus=True),
    "guards": Task(guards),
    "adam": Task(adam_alone),
    "clip": Task(clip_alone, writes_gradients=True),
    "instruction-sets": Task(each_instruction_set, in_every_framework=False),
}
