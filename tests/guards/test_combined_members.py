"""What programs do to a CombinedOptimizer reaches its members, of whatever kind they are."""

import copy
from collections import defaultdict

import pytest

from helpers import assert_same_bits, get_driver, normal


@pytest.fixture
def torch():
    return get_driver("torch").lib


def combined(first, second=None):
    d = get_driver("torch")
    params = [d.parameter(normal(shape)) for shape in ((6, 5), 5)]
    members = [first(params[:1], lr=0.01), (second or d.ts.FusedAdamW)(params[1:], lr=0.02)]
    return d.lib.nn.ParameterList(params), d.ts.CombinedOptimizer(members, grad_clip=1e9)


def stepped(model, optimizer, steps=3):
    for step in range(steps):
        for param in model:
            param.grad = param.detach().sin() + step
        optimizer.step()
    return [param.detach().numpy().copy() for param in model]


@pytest.mark.parametrize("kind", ["OneCycleLR", "CyclicLR"])
def test_a_cyclic_scheduler_sets_momentum_and_betas_as_it_would_for_each(torch, kind):
    make, found = getattr(torch.optim.lr_scheduler, kind), []
    for as_one in (True, False):
        model, whole = combined(torch.optim.Muon)
        optimizers = [whole] if as_one else whole.optimizers
        schedules = [make(o, 0.01, 9 if kind == "OneCycleLR" else 0.1) for o in optimizers]
        for _ in range(6):
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                weights = stepped(model, optimizer, 1)
                schedule.step()
        found.append(weights)
        assert whole.param_groups[1]["betas"][0] != 0.9
    assert_same_bits(*found)


def test_edits_of_the_groups_and_the_state_count(torch):
    model, optimizer = combined(torch.optim.Muon)
    before = stepped(model, optimizer)
    for index, group in enumerate(optimizer.param_groups):
        optimizer.param_groups[index] = group | {"lr": 0.0}
    optimizer.__setstate__({"state": defaultdict(dict)})
    assert_same_bits(stepped(model, optimizer, 1), before)
    assert optimizer.state[model[1]]["step"].item() == 1
    optimizer.param_groups.pop()
    with pytest.raises(ValueError, match="remove a group in one of"):
        optimizer.step()
    assert len(copy.deepcopy(optimizer).param_groups) == 2


def test_a_schedule_free_member_hears_of_training_and_evaluation(torch):
    class ScheduleFree(torch.optim.SGD):
        def train(self):
            modes.append("train")

        def eval(self):
            modes.append("eval")

    modes, (_, optimizer) = [], combined(ScheduleFree)
    optimizer.train()
    optimizer.eval()
    assert modes == ["train", "eval"]


def through_distributed_checkpoint(saved, resumed, folder, flat):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    options = states.StateDictOptions(flatten_optimizer_state_dict=flat)
    got = [states.get_optimizer_state_dict(*run, options=options) for run in (saved, resumed)]
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(got[0], checkpoint_id=folder)
        dcp.load(got[1], checkpoint_id=folder)
    states.set_optimizer_state_dict(*resumed, got[1], options=options)
    resumed[0].load_state_dict(saved[0].state_dict())


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("kind", ["Adagrad", "SGD"])
def test_a_member_may_have_state_from_the_start_or_never(torch, tmp_path, kind, flat):
    runs = [combined(getattr(torch.optim, kind)) for _ in range(2)]
    stepped(*runs[0])
    through_distributed_checkpoint(*runs, tmp_path, flat)
    assert_same_bits(*(stepped(*run) for run in runs))


@pytest.mark.parametrize("flat", [False, True])
def test_state_that_a_distributed_checkpoint_would_drop_is_missed(torch, tmp_path, flat):
    runs = [combined(torch.optim.Adagrad, torch.optim.Adam) for _ in range(2)]
    stepped(*runs[0])
    with pytest.raises(ValueError, match="optimizer 1 had state"):
        through_distributed_checkpoint(*runs, tmp_path, flat)


def test_a_file_holds_what_a_wrappers_state_dict_has_or_is_refused(torch, tmp_path):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, params, lr):
            self.inner, self.more = torch.optim.Adam(params, lr), {}
            super().__init__(self.inner.param_groups, self.inner.defaults)
            self.step, self.load_state_dict = self.inner.step, self.inner.load_state_dict

        def state_dict(self):
            return self.inner.state_dict() | self.more

    ts, runs = get_driver("torch").ts, [combined(Wrapper) for _ in range(2)]
    stepped(*runs[0])
    ts.save_checkpoint(tmp_path / "file", *runs[0])
    ts.load_checkpoint(tmp_path / "file", *runs[1])
    assert_same_bits(*(stepped(*run) for run in runs))
    runs[0][1].optimizers[0].more = {"slow": 1}
    with pytest.raises(TypeError, match="cannot hold 'slow' of Wrapper"):
        ts.save_checkpoint(tmp_path / "file", *runs[0])


def test_a_file_refuses_paddles_lookahead_which_hides_its_state(paddle_cpu, tmp_path):
    paddle, ts = paddle_cpu.lib, paddle_cpu.ts
    model = paddle.nn.Linear(3, 3)
    member = paddle.incubate.LookAhead(paddle.optimizer.Adam(parameters=model.parameters()))
    optimizer = ts.CombinedOptimizer([member])
    model(paddle.ones([3])).sum().backward()
    optimizer.step()
    with pytest.raises(TypeError, match="leaves out the state of the Adam inside it"):
        ts.save_checkpoint(tmp_path / "file", model, optimizer)
