"""patch(), in what both frameworks share."""

import copy
import inspect
import io
import os
import pickle
import sys
import types

import numpy as np
import pytest

import twinstep
from helpers import assert_same_bits, with_grads
from unedited.programs import RULES, Program, beside_stock, is_ours, stock_class


def ours_of(d, rule):
    return d.our_class("SGD" if (d.name, rule) == ("torch", "Momentum") else rule)


@pytest.mark.parametrize("rule", RULES)
def test_a_stock_class_makes_ours_with_our_bits(cpu, rule):
    kind = stock_class(cpu, rule)  # as a library has it, which was imported before the patch
    program, report = beside_stock(lambda: Program(cpu, rule, kind=kind).train("....."))
    assert isinstance(program.optimizer, kind) and isinstance(program.optimizer, ours_of(cpu, rule))
    assert type(program.optimizer).__name__ == kind.__name__
    assert report.startswith(f"replaced {cpu.name}.optim") and "\n" not in report
    named = Program(cpu, rule, kind=ours_of(cpu, rule)).train(".....")
    assert_same_bits(program.weights(), named.weights())


def test_patches_nest_and_leave_no_trace(cpu, capsys):
    kind = stock_class(cpu, "AdamW")

    def traces():
        clip = cpu.lib.nn.utils.clip_grad_norm_
        return dict(vars(kind)), clip, list(sys.meta_path), dict(os.environ)

    Program(cpu)
    signature, before = inspect.signature(kind), traces()
    with cpu.ts.patch():
        with twinstep.patch() as inner:
            assert stock_class(cpu, "AdamW") is kind and inspect.signature(kind) == signature
        inner.undo()
        made = [Program(cpu), Program(cpu)]
    assert traces() == before and not Program(cpu).is_fused
    assert all(program.train().is_fused for program in made)
    assert capsys.readouterr().err.count("twinstep: replaced") == 1


def test_stock_checks_the_arguments_and_our_own_classes_are_left_alone(cpu):
    with twinstep.patch() as patch:
        with pytest.raises(TypeError, match="moment_dtype"):
            Program(cpu, moment_dtype="bfloat16")
        own = Program(cpu, kind=cpu.ts.FusedAdamW, grad_clip=1.0).train()
    assert type(own.optimizer) is cpu.ts.FusedAdamW and not patch.report


def test_a_class_that_we_lack_and_a_subclass_stay_stock(cpu):
    class Early(stock_class(cpu, "AdamW")):
        pass

    def derived_from_an_object():  # as Horovod does
        return type("Derived", (type(Program(cpu).optimizer),), {})

    with twinstep.patch() as patch:
        late = type("Late", (stock_class(cpu, "SGD"),), {})
        kinds = [Early, late, stock_class(cpu, "Adamax"), derived_from_an_object()]
        programs = [Program(cpu, kind=kind).train() for kind in kinds]
        assert Program(cpu, kind=type(Program(cpu).optimizer)).train().is_fused
    assert [type(program.optimizer) for program in programs] == kinds
    assert not any(program.is_fused for program in programs)
    for words in (
        "Early stock: it is a subclass of",
        "Late stock",
        "Adamax stock: twinstep has no",
    ):
        assert words in patch.report


def test_a_class_that_the_program_has_edited_stays_stock(cpu, monkeypatch):
    kind = stock_class(cpu, "SGD")
    monkeypatch.setattr(kind, "step", lambda self: None)
    program, report = beside_stock(lambda: Program(cpu, "SGD").train(), 0)
    assert not program.is_fused and "unedited has put its own step into SGD" in report


@pytest.mark.filterwarnings("ignore:.*duplicate")
def test_a_parameter_that_is_listed_twice_is_stepped_twice(cpu):
    _, report = beside_stock(lambda: Program(cpu, "SGD", lambda a, b: [a, b, a]).train(), 0)
    assert "stock: a parameter is listed twice" in report


def test_generators_of_parameters_are_read_once(cpu):
    def groups(a, b):
        return iter([{"params": [a]}, {"params": iter([b]), "weight_decay": 0.5}])

    assert beside_stock(lambda: Program(cpu, groups=groups).train())[0].is_fused


def test_without_our_operators_all_stays_stock(cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, f"twinstep.{cpu.name}.swap", None)
    program, report = beside_stock(lambda: Program(cpu).train(), 0)
    assert not program.is_fused and "AdamW stock: import of twinstep" in report


def layout(value):
    if isinstance(value, dict):
        return {key: layout(item) for key, item in value.items()}
    return (value.dtype, list(value.shape)) if hasattr(value, "dtype") else value


def through_a_file(d, value):
    d.lib.save(value, file := io.BytesIO())
    assert b"twinstep" not in file.getvalue()
    file.seek(0)
    return d.lib.load(file)


@pytest.mark.parametrize("rule", RULES)
def test_a_run_goes_from_stock_to_ours_and_back_through_its_own_files(cpu, rule):
    def saved(program):
        state = program.optimizer.state_dict()
        return through_a_file(cpu, state) if state else state

    first = Program(cpu, rule).train()
    with twinstep.patch():
        second = Program(cpu, rule).resume(first, saved(first)).train()
        again = Program(cpu, rule).resume(second, saved(second))
    assert layout(saved(second)) == layout(saved(first))
    third = Program(cpu, rule).resume(second, saved(second)).train()
    np.testing.assert_allclose(third.weights(), first.train("." * 6).weights(), atol=2e-6)
    assert_same_bits(again.train().weights(), second.train().weights())
    assert second.is_fused and again.is_fused


def test_a_load_in_place_into_the_state_dict_takes_the_step_count_too(cpu):
    def tensors(state):
        entries = state["state"].values() if cpu.name == "torch" else [state]
        return [tensor for entry in entries for _, tensor in sorted(entry.items())]

    def run():  # as distributed checkpoints are loaded
        states = [Program(cpu).train("." * 9), program := Program(cpu).train("....")]
        for source, target in zip(
            *(tensors(p.optimizer.state_dict()) for p in states), strict=True
        ):
            cpu.fw.assign(target, source)
        return program.train()

    assert beside_stock(run)[0].is_fused


@pytest.mark.parametrize("rule", RULES)
def test_a_refusal_in_mid_run_hands_the_state_back_to_stock(cpu, rule):
    def run():
        program = Program(cpu, rule).train()
        kept_step = program.optimizer.step
        program.params[0].main_grad = cpu.tensor(np.ones((4, 3), np.float32))
        program.optimizer.step = lambda: kept_step()
        return program.train()

    program, report = beside_stock(run)
    assert type(program.optimizer) is stock_class(cpu, rule)
    assert "went back to the stock" in report and "main_grad" in report
    assert layout(program.optimizer.state_dict()) == layout(run().optimizer.state_dict())


def test_an_error_of_the_programs_own_hands_nothing_back(cpu):
    class Rate:
        def __float__(self):
            raise ValueError("the program's own")

    with twinstep.patch():
        program = Program(cpu).train()
    if cpu.name == "torch":
        program.optimizer.register_step_pre_hook(lambda *_: float(Rate()))
    else:
        program.optimizer.get_lr = Rate
    with pytest.raises(ValueError, match="the program's own"):
        program.train()
    assert program.is_fused


# The clip function.


def test_the_clip_function_is_replaced_where_it_was_imported_before(cpu, monkeypatch):
    library = types.ModuleType("library")
    library.clip = stock = cpu.lib.nn.utils.clip_grad_norm_
    monkeypatch.setitem(sys.modules, "library", library)
    with twinstep.patch() as patch:
        kept, params = library.clip, with_grads(cpu, [3e19, 4e19])  # Stock's norm overflows.
        assert kept(parameters=params, max_norm=1.0).item() == np.float32(5e19)
    np.testing.assert_allclose(cpu.numpy(params[0].grad), [0.6, 0.8], 1e-6)
    assert patch.report.startswith(f"replaced {cpu.name}.nn.utils.clip_grad_norm_")
    assert library.clip is stock and kept(with_grads(cpu, [3e19, 4e19]), 1.0).item() == np.inf


@pytest.mark.parametrize(("times", "arguments"), [(2, (1.0,)), (1, (1.0, 0)), (1, (-1.0,))])
def test_a_clip_call_that_we_cannot_serve_is_stocks(cpu, times, arguments):
    def clip():
        params = with_grads(cpu, [3, 4])
        norm = cpu.lib.nn.utils.clip_grad_norm_(params * times, *arguments)
        return [cpu.numpy(norm), cpu.numpy(params[0].grad)]

    with twinstep.patch() as patch:
        found = clip()
    assert_same_bits(found, clip())
    assert "clip_grad_norm_ stock: " in patch.report


def test_an_iterator_is_clipped_only_where_stock_clips_it(cpu):
    def clip():
        params = with_grads(cpu, [3, 4])
        cpu.lib.nn.utils.clip_grad_norm_(iter(params), 1.0)
        return cpu.numpy(params[0].grad)

    with twinstep.patch() as patch:
        found = clip()
    np.testing.assert_allclose(found, clip(), 1e-6)
    assert ("clips nothing" in patch.report) == (found[0] == 3)


def test_a_clip_function_that_we_lack_is_reported(cpu):
    with twinstep.patch() as patch:
        cpu.lib.nn.utils.clip_grad_value_(params := with_grads(cpu, [3, 1]), 2.0)
    assert cpu.numpy(params[0].grad).tolist() == [2, 1] and "value_ stock" in patch.report


# Scalers.


def scaled(d, make_scaler, rule="AdamW", **settings):
    program = Program(d, rule, **settings)
    program.scaler = make_scaler()
    return program


def progress(scaler):
    return {key: np.asarray(value).tolist() for key, value in scaler.state_dict().items()}


@pytest.mark.parametrize("rule", ["AdamW", "Adamax"])
def test_the_scaler_skips_and_unscales_as_stock_does(cpu, make_scaler, rule):
    ends = []

    def run():
        program = scaled(cpu, make_scaler, rule).train("..X...X")
        program.backward()
        program.step()
        ends.append((program.grads(), progress(program.scaler)))
        return program

    program, report = beside_stock(run)
    assert isinstance(program.scaler, cpu.ts.GradScaler) and "amp.GradScaler with" in report
    assert_same_bits(ends[1][0], ends[0][0])
    assert ends[1][1] == ends[0][1]


@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|only be enabled on)")
def test_a_scaler_that_stock_turns_off_stays_off(cpu):
    if cpu.gpu_names():
        pytest.skip("with a GPU the scaler stays on")
    program, report = beside_stock(lambda: scaled(cpu, cpu.lib.amp.GradScaler).train())
    assert not is_ours(program.scaler) and "GradScaler stock: it is turned off" in report


def test_a_scaler_goes_back_to_stock_in_the_middle_of_an_iteration(cpu, make_scaler):
    def run():
        program = scaled(cpu, make_scaler, "SGD").train(".X.")
        program.backward()
        program.scaler.unscale_(program.optimizer)
        program.backward()  # Ours refuses the step on this mix, and stock takes it.
        program.step()
        program.clear()
        return program.train(".X.")

    program, report = beside_stock(run, 1e-4)
    assert not is_ours(program.scaler) and "GradScaler: step() on a mix" in report
    assert progress(program.scaler) == progress(run().scaler)


def test_a_main_grad_that_stock_ignores_is_not_unscaled_in_the_gradients_place(cpu, make_scaler):
    def run():
        program = scaled(cpu, make_scaler, "SGD").train()
        program.params[0].main_grad = cpu.tensor(np.ones((4, 3), np.float32))
        return program.train(".X.")

    assert beside_stock(run)[1].count("went back") == 2


def test_an_optimizer_that_goes_back_in_a_step_that_overflows_skips_it(cpu, make_scaler):
    def run():
        program = scaled(cpu, make_scaler, **{"fused": True} if cpu.name == "torch" else {}).train()
        if cpu.name == "torch":
            program.optimizer.param_groups[0]["eps"] = -1e-12
        else:
            program.optimizer._epsilon = -1e-12
        program.train("X")
        assert not program.is_fused and (cpu.name == "torch" or program.scaler._cache_found_inf)
        return program.train()

    assert is_ours(beside_stock(run)[0].scaler)


def test_a_pickled_scaler_is_stocks_and_a_copy_is_ours(cpu, make_scaler):
    with twinstep.patch():
        scaler = scaled(cpu, make_scaler).train("..X.").scaler
        copied, data = copy.deepcopy(scaler), pickle.dumps(scaler)
    assert is_ours(copied) and b"twinstep" not in data
    assert progress(pickle.loads(data)) == progress(copied) == progress(scaler)
