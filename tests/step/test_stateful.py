"""Random programs, run by both frameworks and by a model of the protocol on the specification."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

from helpers import need_module

need_module("hypothesis")  # A GPU machine may not have it.

# ruff: noqa: E402
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from test_layout import LAYOUTS, laid_out

from helpers import assert_same_bits, get_driver, load_state, normal
from twinstep import TwinstepWarning
from twinstep.tools import reference
from twinstep.tools.drivers import FRAMEWORKS

shapes = st.lists(st.sampled_from([1, 2, 5, 17]), min_size=1, max_size=3).map(tuple) | st.just(
    (4100,)
)
tensors = st.tuples(
    shapes, st.sampled_from(["float32", "float16", "bfloat16"]), st.sampled_from(LAYOUTS)
)
optimizers = st.fixed_dictionaries(
    {
        "tensors": st.lists(tensors, min_size=1, max_size=3),
        "kind": st.sampled_from(["Adam", "AdamW"]),
        "amsgrad": st.booleans(),
        "master_weights": st.sampled_from([True, False, "remainder", "stochastic"]),
        "moment_dtype": st.sampled_from(["float32", "bfloat16"]),
        "limit": st.sampled_from([None, 0.5]),
    }
)
which = st.integers(0, 1)
SCALER = {"growth_interval": 2, "hysteresis": 2, "refill": "growth"}


class Side:
    """One framework's objects. Each optimizer has a model of its own."""

    def __init__(self, name, specs, weights):
        self.d, self.specs = get_driver(name), specs
        self.params = [
            [
                self.d.wrap(laid_out(self.d, w, t[2])[0])
                for w, t in zip(ws, spec["tensors"], strict=True)
            ]
            for ws, spec in zip(weights, specs, strict=True)
        ]
        self.models = [self.d.lib.nn.ParameterList(params) for params in self.params]
        self.renew()

    def renew(self):
        d = self.d
        self.scaler = d.scaler(init_scale=3.0, **SCALER)
        self.optimizers = [
            d.optimizer(
                params,
                spec["kind"],
                lr=0.01,
                weight_decay=0.1,
                grad_clip=spec["limit"] and d.ts.ClipGradByGlobalNorm(spec["limit"]),
                **{key: spec[key] for key in ("amsgrad", "master_weights", "moment_dtype")},
            )
            for params, spec in zip(self.params, self.specs, strict=True)
        ]


@seed(20261225)
@settings(
    max_examples=60,
    stateful_step_count=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
class Training(RuleBasedStateMachine):
    @initialize(specs=st.tuples(optimizers, optimizers))
    def build(self, specs):
        self.adams = []
        for spec in specs:
            shared = {
                "lr": 0.01,
                "decay" if spec["kind"] == "AdamW" else "l2": 0.1,
                "amsgrad": spec["amsgrad"],
            }
            clip = spec["limit"] and reference.Clip(spec["limit"])
            params = [
                reference.Parameter(normal(s, dtype=t), clip=clip, **shared)
                for s, t, _ in spec["tensors"]
            ]
            self.adams.append(
                reference.Optimizer(params, spec["master_weights"], spec["moment_dtype"])
            )
        weights = [[p.weight for p in adam.params] for adam in self.adams]
        self.sides = [Side(name, specs, weights) for name in FRAMEWORKS]
        self.scaler = reference.Scaler(3.0, **SCALER)
        self.grads = [[None] * len(adam.params) for adam in self.adams]
        self.end_iteration()
        self.backward(0, 1.0, 0.0)

    def end_iteration(self):
        self.stage, self.found, self.verdicts = ["ready", "ready"], [False, False], []

    def call(self, legal, method, index=None):
        for side in self.sides:
            arguments = [] if index is None else [side.optimizers[index]]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TwinstepWarning)
                if legal or (method, side.d.name) == ("update", "paddle"):  # as in stock Paddle
                    getattr(side.scaler, method)(*arguments)
                else:
                    with pytest.raises(RuntimeError, match=method):
                        getattr(side.scaler, method)(*arguments)
        return legal

    def present(self, index):
        return [grad for grad in self.grads[index] if grad is not None]

    def rewrite(self, index, new):
        new = iter(new)
        self.grads[index] = [None if grad is None else next(new) for grad in self.grads[index]]

    @rule(
        number=st.integers(0, 999),
        size=st.sampled_from([1e-3, 1.0, 300.0]),
        overflow=st.sampled_from([0, 0, 0.4]),
    )
    def backward(self, number, size, overflow):
        random = np.random.default_rng(number)
        for index, adam in enumerate(self.adams):
            for position, param in enumerate(adam.params):
                grad = random.normal(0, size, param.weight.shape)
                if random.random() < overflow:
                    grad.flat[-1] = np.inf
                grad = None if random.random() < 0.2 else reference.narrow(grad, param.weight.dtype)
                self.grads[index][position] = grad
                for side in self.sides:
                    view = (
                        None if grad is None else laid_out(side.d, grad, random.choice(LAYOUTS))[0]
                    )
                    side.d.set_grads([side.params[index][position]], [view])

    @rule(index=which)
    def unscale(self, index):
        if self.call(self.stage[index] == "ready", "unscale_", index):
            inverse = float(np.float32(1 / self.scaler.scale))
            self.rewrite(index, [reference.scaled(g, inverse) for g in self.present(index)])
            self.found[index] = not np.isfinite(reference.norm(self.present(index)))
            self.verdicts += [self.found[index]] * bool(self.present(index))
            self.stage[index] = "unscaled"

    @rule(index=which)
    def clip(self, index):
        for side in self.sides:
            norm = side.d.ts.clip_grad_norm_(side.params[index], 2.0)
            assert_same_bits(side.d.numpy(norm), reference.norm(self.present(index)))
        self.rewrite(index, reference.clipped(self.present(index), 2.0, 1e-6))

    @rule(index=which)
    def step(self, index):
        if self.call(self.stage[index] != "stepped", "step", index):
            adam, scale = (
                self.adams[index],
                self.scaler.scale if self.stage[index] == "ready" else 1,
            )
            adam.skipped_steps += self.found[index]
            skipped = self.found[index] or adam.step(self.grads[index], scale)
            self.verdicts += [skipped] * bool(self.present(index))
            self.stage[index] = "stepped"
            for side in self.sides:
                assert side.optimizers[index].step_skipped.item() == skipped

    @rule()
    def update(self):
        if self.call(self.stage != ["ready", "ready"], "update"):
            if self.verdicts:
                self.scaler.update(any(self.verdicts))
            self.end_iteration()

    @precondition(lambda self: self.stage == ["ready", "ready"])
    @rule()
    def reload_state_dicts(self):
        for side in self.sides:
            old_scaler, old_optimizers = side.scaler, side.optimizers
            side.renew()
            side.scaler.load_state_dict(old_scaler.state_dict())
            for new, old in zip(side.optimizers, old_optimizers, strict=True):
                load_state(new, old.state_dict())

    @precondition(lambda self: self.stage == ["ready", "ready"])
    @rule(direction=st.sampled_from([1, -1]))
    def cross_frameworks(self, direction):
        source, target = self.sides[::direction]
        target.renew()
        with tempfile.TemporaryDirectory() as folder:
            for index in range(2):
                for side, move in (
                    (source, source.d.ts.save_checkpoint),
                    (target, target.d.ts.load_checkpoint),
                ):
                    move(
                        Path(folder, "run"), side.models[index], side.optimizers[index], side.scaler
                    )

    @invariant()
    def all_agree(self):
        for side in self.sides:
            d = side.d
            assert side.scaler.get_scale() == self.scaler.scale
            for index, adam in enumerate(self.adams):
                assert side.optimizers[index].skipped_steps.item() == adam.skipped_steps
                for param, expected, grad in zip(
                    side.params[index], adam.params, self.grads[index], strict=True
                ):
                    assert_same_bits(d.numpy(param), expected.weight)
                    assert np.isfinite(reference.widen(expected.weight)).all()
                    if grad is not None:
                        assert_same_bits(d.numpy(param.grad), grad)
                    if expected.step:
                        state = expected.state | {"step": np.int64(expected.step)}
                        assert_same_bits(d.state(side.optimizers[index], param), state)


TestTraining = Training.TestCase
