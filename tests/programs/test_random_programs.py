"""Random programs give the same results with stock, with our classes, and under `patch()`.

Stock and the named class run side by side. The patch serves every stock optimizer and is slow to
enter, so the patched twin replays the program afterwards, against what stock showed at each point.
"""

import sys

import numpy as np
import pytest

from helpers import need_module

need_module("hypothesis")  # A GPU machine may not have it.

# ruff: noqa: E402
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from twin import SHAPES, SWAPS, Batch, Setup
from twin_paddle import PaddleTwin
from twin_torch import TorchTwin

import twinstep
from helpers import INF, NAN, get_driver, need_paddle

TWINS = {"torch": TorchTwin, "paddle": PaddleTwin}
CASES = [(name, *each) for name, twin in TWINS.items() for each in twin.RULES]
SETTINGS = settings(
    max_examples=6,
    stateful_step_count=40,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Add `Phase.shrink` to shorten a failing program. It takes minutes.
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
# The betas are small, so a count that is off by one moves a weight by far more than this.
TOLERANCE = {"rtol": 1e-5, "atol": 3e-6}

picks = st.integers(0, 59)  # The action takes the remainder, to choose among what there is.
seeds = st.integers(0, 99)
batches = st.builds(
    Batch,
    seed=seeds,
    unused=st.frozensets(st.integers(0, len(SHAPES) - 1), max_size=3),
    clip=st.sampled_from([None, 1.0, 100.0]),
    clear=st.sampled_from(["model", "optimizer", "zeros"]),
)
# An edit is often followed by a step at once, before a later rule can overwrite or repair it.
next_steps = st.none() | batches
bad_values = st.sampled_from([INF, NAN])
writes = st.sampled_from(["in place", "data", "own"])
# Whose state dict each twin loads. The patched twin runs last, so only it can load its own.
sources = st.fixed_dictionaries(
    {
        "stock": st.sampled_from(["stock", "named"]),
        "named": st.sampled_from(["named", "stock"]),
        "patched": st.sampled_from(["patched", "stock", "named"]),
    }
)


def assert_agrees(twin, action, expected):
    seen, where = twin.act(*action), f"the {twin.role} twin, after {action}"
    assert seen.keys() == expected.keys(), f"{where}: {seen.keys() ^ expected.keys()}"
    for key, right in expected.items():
        found = seen[key]
        assert (found.dtype, found.shape) == (right.dtype, right.shape), f"{where}: {key}"
        assert np.allclose(found, right, **TOLERANCE), f"{where}: {key} is {found}, not {right}"


def when(condition):
    return precondition(lambda self: self.stock is not None and condition(self))


def has_state(machine):
    return bool(machine.stock.with_state())


def has_counts(machine):
    return "Adam" in machine.kind and has_state(machine)


def has_powers(machine):
    return machine.d.name == "paddle" and has_counts(machine)


def can_add_a_group(machine):
    stock = machine.stock
    return len(stock.params) < len(SHAPES) and (stock.setup.grouped or machine.d.name == "torch")


class Program(RuleBasedStateMachine):
    def __init__(self, d, kind, options):
        super().__init__()
        self.d, self.kind, self.options, self.stock = d, kind, options, None
        self.history = []  # each action, and what stock showed after it
        self.saved = {}

    def twin(self, role):
        return TWINS[self.d.name](self.d, role, self.setup, self.saved)

    def do(self, *action, then=None):
        expected = self.stock.act(*action)
        self.history.append((action, expected))
        if self.named is not None:
            assert_agrees(self.named, action, expected)
        if then is not None:
            self.do("train", then)

    @initialize(
        dtype=st.sampled_from(["float32", "float64"]),
        grouped=st.sampled_from([True, True, False]),
        made_early=st.booleans(),
        first=st.lists(batches, max_size=3),
    )
    def start(self, dtype, grouped, made_early, first):
        self.setup = Setup(self.kind, self.options, dtype, grouped)
        self.made_early = made_early
        self.stock, self.named = self.twin("stock"), self.twin("named")
        self.do("train", *first)
        self.save_and_keep()

    def save_and_keep(self):
        """Gives the rules that load something to load, even in a program that never saves."""
        self.labels = []
        self.save(through_a_file=False, then=None)
        self.keep(then=None)

    def teardown(self):
        if self.stock is None or sys.exc_info()[0] is not None:  # The program did not finish.
            return
        self.do("train", Batch(0))
        self.do("train", Batch(1))
        *while_patched, afterwards = self.history
        early = self.twin("patched") if self.made_early else None
        with twinstep.patch():
            patched = early or self.twin("patched")
            for action, expected in while_patched:
                assert_agrees(patched, action, expected)
            assert type(patched.optimizer) is type(self.stock.optimizer)
        assert_agrees(patched, *afterwards)

    # Steps.

    @rule(some=st.lists(batches, min_size=1, max_size=4))
    def train(self, some):
        self.do("train", *some)

    @rule(batch=batches, count=st.integers(2, 5))
    def train_steadily(self, batch, count):
        """Like steps in a row take the optimizer's shortest path."""
        self.do("train", *(batch._replace(seed=batch.seed + i) for i in range(count)))

    @rule(batch=batches, bad=bad_values, then=next_steps)
    def bad_step(self, batch, bad, then):
        self.do("bad_step", batch, bad, then=then)

    @rule(batch=batches, bad=bad_values, following=batches)
    def drop_batch(self, batch, bad, following):
        self.do("drop_batch", batch, bad, following)

    # Parameters and settings.

    @when(can_add_a_group)
    @rule(then=next_steps)
    def add_group(self, then):
        self.do("add_group", then=then)
        self.save_and_keep()  # Earlier state dicts have too few groups.

    @rule(pick=picks, then=next_steps)
    def freeze_or_thaw(self, pick, then):
        self.do("freeze_or_thaw", pick, then=then)

    @rule(pick=picks, seed=seeds, how=st.sampled_from(["in place", "data"]), then=next_steps)
    def write_weight(self, pick, seed, how, then):
        self.do("write_weight", pick, seed, how, then=then)

    @rule(data=st.data(), pick=picks, then=next_steps)
    def edit_setting(self, data, pick, then):
        name, value = data.draw(st.sampled_from(self.stock.settings_to_edit()))
        self.do("edit_setting", name, value, pick, then=then)

    @when(lambda self: len(self.history) > 40 and has_powers(self))
    @rule(name=st.sampled_from(["beta1", "beta2"]), pick=picks, then=next_steps)
    def change_a_beta_in_paddle(self, name, pick, then):
        """The named class raises the new beta to the count, where stock keeps running powers.

        So it leaves the program here, which is why this rule comes late.
        """
        self.named = None
        self.do("edit_setting", name, 0.5, pick, then=then)

    # State.

    @when(has_state)
    @rule(pick=picks, seed=seeds, how=writes | st.just("own, transposed"), then=next_steps)
    def edit_moment(self, pick, seed, how, then):
        self.do("edit_moment", pick, seed, how, then=then)

    @when(has_counts)
    @rule(pick=picks, count=st.integers(0, 12), how=writes, then=next_steps)
    def edit_count(self, pick, count, how, then):
        self.do("edit_count", pick, count, how, then=then)

    @when(has_powers)
    @rule(pick=picks, which=st.integers(0, 1), how=writes, then=next_steps)
    def edit_one_power(self, pick, which, how, then):
        self.do("edit_one_power", pick, which, 0.3, how, then=then)

    @when(lambda self: self.stock.with_state() >= {0, 1, 2})
    @rule(pair=st.sampled_from(SWAPS), then=next_steps)
    def swap(self, pair, then):
        self.do("swap", pair, then=then)

    @when(has_state)
    @rule(pick=picks, how=st.sampled_from(["entry", "tensors", "all"]), then=next_steps)
    def delete(self, pick, how, then):
        self.do("delete", pick, how, then=then)

    # State dicts and copies.

    @rule(then=next_steps)
    def keep(self, then):
        self.do("keep", then=then)

    @rule(through_a_file=st.booleans(), then=next_steps)
    def save(self, through_a_file, then):
        self.labels.append(len(self.history))
        self.do("save", self.labels[-1], through_a_file, then=then)

    @rule(pick=picks, sources=sources, fresh=st.booleans(), then=next_steps)
    def load_saved(self, pick, sources, fresh, then):
        self.do("load_saved", self.labels[pick % len(self.labels)], sources, fresh, then=then)

    @rule(fresh=st.booleans(), then=next_steps)
    def load_kept(self, fresh, then):
        self.do("load_kept", fresh, then=then)

    @when(has_state)
    @rule(pick=picks, sources=sources, into_kept=st.booleans(), then=next_steps)
    def load_in_place(self, pick, sources, into_kept, then):
        label = self.labels[pick % len(self.labels)]
        self.do("load_in_place", label, sources, into_kept, then=then)

    @rule(batch=batches, pickled=st.booleans(), then=next_steps)
    def fork(self, batch, pickled, then):
        self.do("fork", batch, pickled, then=then)


def case_id(case):
    name, kind, options = case
    variants = ("amsgrad", "momentum", "nesterov", "use_nesterov", "dampening")
    return "-".join([name, kind, *(key for key in options if key in variants)])


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_a_random_program_has_stocks_results(case):
    name, kind, options = case
    d = get_driver(name)
    if "amsgrad" in options:
        need_paddle(d, (3, 0), "stock has no amsgrad")
    program = seed(case_id(case))(lambda: Program(d, kind, options))
    run_state_machine_as_test(program, settings=SETTINGS)
