"""After a fault at any call of a step or a load, the optimizer is in the state before or after."""

import copy

import numpy as np
import pytest

from helpers import assert_same_bits, load_state, normal, with_grads
from injection import FAULTS, at_call, count_calls, each_call


def as_bytes(d, value):
    if d.fw.is_tensor(value):
        return d.numpy(value).tobytes()
    if isinstance(value, dict):
        return [as_bytes(d, item) for item in value.values()]
    return [as_bytes(d, item) for item in value] if isinstance(value, list) else value


class Trainee:
    """Two groups, a clip, a master, and a weight that the operator gets a copy of."""

    def __init__(self, d, steps, lr=0.1):
        self.d = d
        self.params = with_grads(d, normal(3, 1), normal(2, 2, dtype="bfloat16"))
        self.params += [d.wrap(d.tensor(normal((2, 2), 3))[:, 0])]
        self.clip = d.ts.ClipGradByGlobalNorm(0.1)
        groups = [{"params": self.params[:1]}, {"params": self.params[1:]}]
        self.optimizer = d.optimizer(groups, lr=lr, grad_clip=self.clip, seed=steps)
        for _ in range(steps):
            self.optimizer.step()

    def with_a_first_gradient(self):
        self.d.set_grads(self.params[2:], [normal(2, 4)])
        return self

    def seen(self):
        """What a program can see. State that is all zeros is the same as none."""
        d, optimizer = self.d, self.optimizer
        saved = optimizer.state_dict()
        if d.name == "torch":
            assert all(group["grad_clip"] is self.clip for group in optimizer.param_groups)
            state = {key: record for key, record in saved["state"].items() if record["step"]}
            rest = [[group["lr"] for group in saved["param_groups"]], saved["twinstep"]]
            state = [dict(sorted(record.items())) for _, record in sorted(state.items())]
        else:
            request = optimizer._request()
            records = optimizer._engine.state.records(request, range(len(self.params)))
            stepped = [self.params[i].name for i in sorted(records) if records[i].get("step")]
            entries = saved | saved.pop("master_weights", {})
            own = [
                [v for k, v in entries.items() if k == n or k.startswith(f"{n}_")] for n in stepped
            ]
            tags = [
                v[4:]
                for k, v in entries.items()
                if "twinstep" in k and any(map(k.startswith, stepped))
            ]
            state = [[v for v in values if "twinstep" not in v.name] for values in own]
            rest = tags
        return as_bytes(d, [[p.detach() for p in self.params], state, rest])


def scenarios(d):
    def step(steps, first_gradient):
        trainee = Trainee(d, steps)
        if first_gradient:
            trainee.with_a_first_gradient()
        return trainee, trainee.optimizer.step

    source = Trainee(d, 2, lr=0.1 if d.name == "paddle" else 0.5).with_a_first_gradient()
    source.optimizer.step()
    saved = copy.deepcopy(source.optimizer.state_dict())

    def load():
        trainee = Trainee(d, 1)
        return trainee, lambda: load_state(trainee.optimizer, saved)

    def later_step():
        trainee = Trainee(d, 1).with_a_first_gradient()
        trainee.optimizer.step()
        return trainee, trainee.optimizer.step

    return {
        "a first step": lambda: step(0, True),
        "a first gradient": lambda: step(1, True),
        "a later step": later_step,
        "a load": load,
    }


def outcomes(make):
    """What is seen before and after the action, and in each case after one more step."""
    found = []
    for acts in (False, True):
        trainee, action = make()
        if acts:
            action()
        now = trainee.seen()
        trainee.optimizer.step()
        found.append((now, trainee.seen()))
    assert found[0] != found[1]
    return found


SCENARIOS = ["a first step", "a first gradient", "a later step", "a load"]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_fault_at_any_call_leaves_the_state_before_or_after(cpu, scenario):
    """No handler of a step or a load tells the faults apart, so they take turns."""
    make = scenarios(cpu)[scenario]
    allowed, reached = outcomes(make), set()
    for number, trainee in enumerate(each_call(make, *FAULTS), 1):
        now = trainee.seen()
        trainee.optimizer.step()
        outcome = now, trainee.seen()
        assert outcome in allowed, f"at call {number}"
        reached.add(allowed.index(outcome))
    assert reached == {0, 1}


@pytest.mark.parametrize("scenario", ["a first gradient", "a load"])
def test_a_signal_handler_saves_the_state_before_or_after(cpu, scenario):
    make = scenarios(cpu)[scenario]
    (before, _), (after, _) = outcomes(make)
    for number in range(1, 10**4, 3):
        (trainee, action), saved = make(), []
        if not at_call(number, action, lambda t=trainee, s=saved: s.append(t.seen())):
            break
        assert saved[0] in (before, after), f"at call {number}"
        assert trainee.seen() == after, f"at call {number}"
    assert number > 100


def test_an_error_after_the_write_does_not_step_again(cpu, monkeypatch):
    trainee = Trainee(cpu, 0).with_a_first_gradient()
    trainee.optimizer.step()

    def fail(*_):
        raise ValueError("after the operator")

    monkeypatch.setattr("twinstep.core.framework.strides.Staging.write_back", fail)
    with pytest.raises(ValueError, match="after the operator"):
        trainee.optimizer.step()
    assert cpu.state(trainee.optimizer, trainee.params[0])["step"] == 2


def test_a_group_that_is_left_out_keeps_its_state(cpu):
    name, results = "param_groups" if cpu.name == "torch" else "_param_groups", []
    for one_at_a_time in (False, True):
        params = with_grads(cpu, [1, 2], [3])
        optimizer = cpu.optimizer([{"params": [param]} for param in params])
        groups = getattr(optimizer, name)
        for step in range(4):
            cpu.set_grads(params, [normal(2, step), normal(1, step)])
            for some in [[group] for group in groups] if one_at_a_time else [groups]:
                setattr(optimizer, name, some)
                optimizer.step()
        results.append([cpu.numpy(param) for param in params])
    assert_same_bits(*results)


def test_a_first_gradient_costs_no_work_for_the_other_parameters(cpu):
    calls = []
    for count in (50, 500):
        params = with_grads(cpu, *[[1]] * count)
        cpu.set_grads(params[:1], [None])
        optimizer = cpu.optimizer(params)
        optimizer.step()
        cpu.set_grads(params[:1], [[1]])
        calls.append(count_calls(optimizer.step))
        assert cpu.state(optimizer, params[0])["step"] == 1
    assert calls[1] < calls[0] + 20


@pytest.mark.parametrize(
    ("cut", "options"),
    [
        (lambda whole: (whole, whole.t()), {"moment_dtype": "bfloat16"}),
        (lambda whole: (whole[:, :3], whole[:, 1:]), {}),
    ],
)
def test_weights_that_overlap_are_refused(cpu, cut, options):
    whole = cpu.tensor(np.zeros((2, 4), np.float32))
    params = [cpu.wrap(part) for part in cut(whole)]
    cpu.set_grads(params, [normal(tuple(param.shape)) for param in params])
    with pytest.raises(ValueError, match="overlap in memory"):
        cpu.optimizer(params, **options).step()
    assert not cpu.numpy(whole).any()


def test_interleaved_weights_are_both_stepped(cpu):
    whole = cpu.tensor(np.zeros((2, 2), np.float32))
    params = [cpu.wrap(whole[:, column]) for column in range(2)]
    cpu.set_grads(params, [[1, 1], [-1, -1]])
    cpu.optimizer(params, lr=1.0).step()
    np.testing.assert_allclose(cpu.numpy(whole), [[-1, 1], [-1, 1]], rtol=1e-6)


def test_a_weight_with_another_shape_of_the_same_size_is_refused(cpu):
    (param,) = with_grads(cpu, normal((2, 3)))
    optimizer = cpu.optimizer([param])
    optimizer.step()
    cpu.set_grads([param], [None])
    if cpu.name == "torch":
        param.data = param.data.t().contiguous()
    else:
        param.get_tensor()._set_dims([3, 2])
    cpu.set_grads([param], [normal((3, 2))])
    with pytest.raises(ValueError, match=r"must have shape \[3, 2\], got \[2, 3\]"):
        optimizer.step()
