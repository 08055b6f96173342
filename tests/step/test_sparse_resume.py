"""A run with `lazy_mode=True` goes on as it would have, whatever the new optimizer was given."""

import copy

import numpy as np
import pytest

from helpers import assert_same_bits, get_driver, normal, optimizer_of
from sparse_helpers import give, random_rows

SHAPE = (12, 3)


class Tables:
    """Two embeddings. `lazy` is the optimizer's keyword, or a list with a key for each group."""

    def __init__(self, d, kind, lazy, combined=False):
        self.d, tables = d, [d.lib.nn.Embedding(*SHAPE, sparse=True) for _ in range(2)]
        self.model = d.lib.nn.Sequential(*tables)
        self.params = [table.weight for table in tables]
        for param in self.params:
            d.fw.without_grad(d.fw.assign, param, d.tensor(normal(SHAPE)))
        settings, held = {"lr": 0.125, "weight_decay": 0.25}, self.params
        if isinstance(lazy, list):
            held = [{"params": [p]} | key for p, key in zip(self.params, lazy, strict=True)]
        else:
            settings["lazy_mode"] = lazy
        self.optimizer = optimizer_of(d, held, kind, combined, **settings)

    def train(self, steps):
        for step in steps:
            give(self.d, self.params, [random_rows(SHAPE, 3, step)] * 2)
            self.optimizer.step()
        return [np.array(self.d.numpy(param)) for param in self.params]

    def save(self, path):
        self.train(range(2))
        self.d.ts.save_checkpoint(path, self.model, self.optimizer)
        return self.train(range(2, 4))

    def resume(self, path, **options):
        self.d.ts.load_checkpoint(path, self.model, self.optimizer, **options)
        return self.train(range(2, 4))


@pytest.mark.parametrize("source", ["torch", "paddle"])
@pytest.mark.parametrize(
    ("kind", "saved", "built", "combined"),
    [
        ("Adam", True, False, False),
        ("AdamW", True, False, True),
        ("Lion", True, False, False),
        ("SGD", True, False, False),
        ("Momentum", [{"lazy_mode": True}, {}], [{}, {"lazy_mode": True}], False),
    ],
)
def test_a_file_restores_lazy_mode(cpu, tmp_path, source, kind, saved, built, combined):
    expected = Tables(get_driver(source), kind, saved, combined).save(tmp_path / "run")
    assert_same_bits(Tables(cpu, kind, built, combined).resume(tmp_path / "run"), expected)


def test_one_group_cannot_take_both_modes(cpu, tmp_path):
    Tables(cpu, "SGD", [{"lazy_mode": True}, {}]).save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"lazy_mode of \w+ in the file"):
        Tables(cpu, "SGD", False).resume(tmp_path / "run")


@pytest.mark.parametrize(("saved", "settings"), [(False, True), (True, False)])
def test_a_run_can_change_its_mode_at_a_file(cpu, tmp_path, saved, settings):
    Tables(cpu, "SGD", saved).save(tmp_path / "run")
    run = Tables(cpu, "SGD", not saved)
    cpu.ts.load_checkpoint(tmp_path / "run", run.model, run.optimizer, settings=settings)
    before, after = run.train([])[0], run.train([2])[0]
    assert (before[-1] == after[-1]).all() == (not saved)  # The last row is never looked up.


@pytest.mark.parametrize(("saved", "built"), [(True, {}), (False, {"lazy_mode": True})])
def test_a_state_dict_turns_lazy_mode_on_but_not_off_in_torch(torch_cpu, saved, built):
    d, weight = torch_cpu, torch_cpu.parameter(normal(SHAPE))
    state = copy.deepcopy(d.optimizer([weight], "Momentum", lazy_mode=saved).state_dict())
    optimizer = d.optimizer([{"params": [weight]} | built], "Momentum")
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lazy_mode"] is True


def test_a_file_names_the_sparse_momentum_that_it_cannot_hold_in_torch(torch_cpu, tmp_path):
    d, run = torch_cpu, Tables(torch_cpu, "SGD", False)
    run.optimizer = d.ts.CombinedOptimizer([d.lib.optim.SGD(run.params, momentum=0.5)])
    with pytest.raises(TypeError, match="'momentum_buffer' of SGD, which is sparse"):
        run.save(tmp_path / "run")
