"""patch(), in what only torch programs do."""

import copy
import pickle

import numpy as np
import pytest

import twinstep
from helpers import assert_same_bits, need_module
from unedited.programs import Program, beside_stock, is_ours

torch = need_module("torch")


@pytest.fixture
def d(torch_cpu):
    return torch_cpu


def test_groups_are_the_programs_own_dicts_with_its_own_keys(d):
    given = []

    def groups(a, b):
        given[:] = [{"params": [a], "grad_clip": 1e-3}, {"params": [b], "name": "b"}]
        return given

    def run():
        program = Program(d, "SGD", groups).train()
        given[1]["lr"] = 0.5
        program.train().optimizer.load_state_dict(program.optimizer.state_dict())
        return program.train()

    def settings(optimizer):
        return [optimizer.defaults, *({**g, "params": None} for g in optimizer.param_groups)]

    program, _ = beside_stock(run)
    assert program.is_fused and settings(program.optimizer) == settings(run().optimizer)


@pytest.mark.parametrize("rule", ["AdamW", "Momentum"])
def test_a_whole_optimizer_is_pickled_as_stocks_and_comes_back_as_ours(d, rule):
    def revived(program, data):
        twin = copy.copy(program)
        twin.params, twin.optimizer, twin.schedule = pickle.loads(data)
        return twin

    with twinstep.patch():
        program = Program(d, rule)
        schedule = torch.optim.lr_scheduler.StepLR(program.optimizer, 1)
        data = pickle.dumps((program.train().params, program.optimizer, schedule))
        ours = revived(program, data)
        assert is_ours(copy.deepcopy(program.optimizer))
    stock = revived(program, data)
    assert b"twinstep" not in data and ours.is_fused and not stock.is_fused
    assert ours.schedule.optimizer is ours.optimizer
    assert_same_bits(ours.train().weights(), program.train().weights())
    np.testing.assert_allclose(stock.train().weights(), program.weights(), atol=2e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"differentiable": True}, "differentiable=True"), ({"capturable": True}, "capturable=True")],
)
def test_arguments_that_we_cannot_serve_leave_a_plain_stock_object(d, settings, words):
    with twinstep.patch() as patch:
        optimizer = Program(d, **settings).optimizer
    assert type(optimizer) is torch.optim.AdamW and words in patch.report
    assert vars(optimizer).keys() == vars(Program(d, **settings).optimizer).keys()


def test_bfloat16_weights_get_no_masters_and_no_wider_moments(d):
    def tensors(program):
        return {k: v.dtype for k, v in program.optimizer.state_dict()["state"][0].items()}

    program, _ = beside_stock(lambda: Program(d, dtype="bfloat16").train(), 0.04)
    assert program.is_fused and tensors(program) == tensors(Program(d, dtype="bfloat16").train())
    program, report = beside_stock(lambda: Program(d, "Momentum", dtype="float16").train(), 0)
    assert not program.is_fused and "float16 weights would take twice the memory" in report


@pytest.mark.parametrize("trouble", ["sparse", "complex"])
def test_closures_hooks_and_schedulers_run_once_in_the_step_that_goes_back(d, trouble):
    calls = []

    def run():
        program = Program(d, "Momentum")
        optimizer = program.optimizer
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        state = program.train().optimizer.state
        extra = torch.ones(2, dtype=torch.cfloat if trouble == "complex" else None)
        optimizer.add_param_group({"params": iter([extra.requires_grad_()]), "initial_lr": 0.1})
        for _ in range(3):
            program.backward()
            extra.grad = extra.detach().to_sparse() if trouble == "sparse" else extra.detach()
            assert optimizer.step(lambda: calls.append("closure") or 7) == 7
            schedule.step()
        calls.append(extra.tolist())
        assert optimizer.state is state and extra in state
        return program

    assert not beside_stock(run)[0].is_fused
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :] and len(calls) == 20


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_called_only_where_stock_calls_it(d, fused):
    counts = []

    def run():
        program, calls = Program(d, fused=fused), []
        program.scaler = torch.amp.GradScaler("cpu")
        program.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        counts.append(program.train(".XX.") and len(calls))
        return program

    assert is_ours(beside_stock(run)[0].scaler)
    assert counts == [4 if fused else 2] * 2


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_the_older_scaler_class_is_replaced_too(d, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with twinstep.patch():
        scaler = torch.cuda.amp.GradScaler(8.0)
    assert isinstance(scaler, torch.cuda.amp.GradScaler) and isinstance(scaler, d.ts.GradScaler)
    assert scaler.scale(torch.ones(())).item() == 8


def test_a_compiled_step_and_a_clip_in_a_whole_graph(d):
    def run():
        torch.compiler.reset()
        program = Program(d)

        @torch.compile(backend="eager", fullgraph=True)
        def clip():
            return torch.nn.utils.clip_grad_norm_(program.params, 1.0)

        step = torch.compile(lambda: program.optimizer.step(), backend="eager")
        for _ in range(3):
            program.backward()
            clip(), step()
        return program

    assert beside_stock(run)[0].is_fused


def test_fabrics_wrapper_outlasts_a_hand_back(d):
    fabric = need_module("lightning").Fabric(accelerator="cpu", devices=1)

    def run():
        program = Program(d)
        program.optimizer = fabric.setup_optimizers(program.optimizer)
        program.train().optimizer.param_groups[0]["eps"] = -1e-12
        program.train().optimizer = program.optimizer.optimizer
        return program

    assert "went back" in beside_stock(run)[1]


def test_get_total_norm_is_the_true_norm(d):
    with twinstep.patch() as patch:
        tensors = (torch.tensor([value]) for value in (3e19, 4e19))
        assert torch.nn.utils.get_total_norm(tensors, foreach=None).item() == np.float32(5e19)
        assert torch.nn.utils.get_total_norm([]).item() == 0
        with pytest.raises(RuntimeError, match="non-finite"):
            torch.nn.utils.get_total_norm(torch.tensor(np.inf), 2, True)
    assert patch.report == "replaced torch.nn.utils.get_total_norm with twinstep's"


@pytest.mark.parametrize("rule", ["AdamW", "SGD", "Momentum"])
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_has_stocks_keys_and_resumes(d, rule, flatten):
    from torch.distributed.checkpoint import state_dict as dcp

    options, keys = dcp.StateDictOptions(flatten_optimizer_state_dict=flatten), []

    def run():
        first, second = Program(d, rule).train(), Program(d, rule)
        models = [torch.nn.ParameterList(program.params) for program in (first, second)]
        saved = dcp.get_optimizer_state_dict(models[0], first.optimizer, options=options)
        keys.append(set(saved) if flatten else {n: set(e) for n, e in saved["state"].items()})
        dcp.set_optimizer_state_dict(models[1], second.optimizer, saved, options=options)
        return second.train()

    assert beside_stock(run)[0].is_fused and keys[0] == keys[1]
