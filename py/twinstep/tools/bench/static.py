"""The clip and the step in a static Paddle program, ours beside stock's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from twinstep.tools.bench import timing
from twinstep.tools.bench.shapes import SHAPES, Shapes, described
from twinstep.tools.bench.timing import Options, Result, Row, Table, time_step
from twinstep.tools.drivers import Driver

MODELS = ["gpt2", "resnet50", "lora", "tiny"]


def _row(d: Driver, name: str, optimizer: Any, shapes: Shapes, options: Options) -> Row:
    """The gradients are persistent variables, so a run holds nothing but the clip and the step."""
    static, constant = d.lib.static, d.lib.nn.initializer.Constant
    main, startup, scope = static.Program(), static.Program(), static.Scope()
    d.lib.enable_static()
    try:
        with static.program_guard(main, startup), static.scope_guard(scope):
            create = partial(d.lib.create_parameter, dtype="float32")
            pairs = [
                [create(shape, default_initializer=constant(value)) for value in (0.0, 0.5)]
                for shape in shapes
            ]
            optimizer(parameters=[param for param, _ in pairs]).apply_gradients(pairs)
            (executor := static.Executor(d.place())).run(startup)
            for _ in range(3):
                executor.run(main)
            outcome = np.ravel(scope.find_var(pairs[-1][0].name).get_tensor())
    finally:
        d.lib.disable_static()

    def step() -> None:
        with d.lib.base.framework._dygraph_guard(None):
            executor.run(main, scope=scope)

    result = Result(name, framework=d.name, outcome=outcome)
    return Row(result, partial(time_step, d, step, warm=options.warm))


def tables(drivers: list[Driver], options: Options) -> Iterator[Table]:
    for d in (d for d in drivers if d.name == "paddle"):
        clip = d.lib.nn.ClipGradByGlobalNorm
        makers = {"twinstep.paddle": d.ts.FusedAdamW, "paddle AdamW": d.lib.optimizer.AdamW}
        for model in MODELS:
            rows = [
                _row(d, name, partial(make, grad_clip=clip(1.0)), SHAPES[model], options)
                for name, make in makers.items()
                if options.includes(name)
            ]
            results = timing.time_in_turns(f"static, {model}", rows, options.rounds or 21)
            yield Table("static", described(model, SHAPES[model]), timing.compare(results))
