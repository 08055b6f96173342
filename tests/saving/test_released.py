"""Programs and data from every release keep working."""

import importlib
import inspect
import operator
import pickle

import pytest

from fp8_helpers import mlp, state
from helpers import assert_same_bits, get_driver, load_state, missing
from released import OPTIONS, SAMPLES, train_fp8, with_weights_of_step_7
from runs import Run
from twinstep.tools.drivers import FRAMEWORKS


def assert_continues(resumed, **options):
    unbroken = Run(resumed.d, **options).train(range(12))
    assert_same_bits(resumed.train(range(7, 12)).everything(), unbroken.everything())


@pytest.mark.parametrize("saved_by", FRAMEWORKS)
def test_the_version_1_checkpoint_loads(cpu, saved_by):
    assert_continues(Run(cpu, seed=1).load(SAMPLES / f"checkpoint-v1-{saved_by}.safetensors"))


@pytest.mark.parametrize("saved_by", FRAMEWORKS)
def test_the_version_2_checkpoint_loads(cpu, saved_by):
    run = Run(cpu, seed=1, kind="Momentum").load(SAMPLES / f"checkpoint-v2-{saved_by}.safetensors")
    assert_continues(run, kind="Momentum")


@pytest.mark.parametrize("saved_by", FRAMEWORKS)
def test_the_version_3_checkpoint_loads(cpu, saved_by):
    options = {"kind": "Combined", "guarded": True}
    run = Run(cpu, seed=1, **options).load(SAMPLES / f"checkpoint-v3-{saved_by}.safetensors")
    assert_continues(run, **options)


@pytest.mark.parametrize(("name", "kind"), [("optimizer", "AdamW"), ("combined", "Combined")])
def test_the_version_3_state_dicts_load(cpu, name, kind):
    options = {"kind": kind, "guarded": True}
    run = with_weights_of_step_7(Run(cpu, seed=1, **options), **options)
    load_state(run.optimizer, cpu.lib.load(str(SAMPLES / f"{name}-v3.{cpu.name}")))
    assert_continues(run, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_saved_state_dicts_load(cpu, version):
    run = with_weights_of_step_7(Run(cpu, seed=1))
    load_state(run.optimizer, cpu.lib.load(str(SAMPLES / f"optimizer-v{version}.{cpu.name}")))
    assert_continues(run)


def test_the_version_1_consolidated_state_dict_loads(cpu):
    """The shards beside it are loaded in tests/ranks/samples.py."""
    run = with_weights_of_step_7(Run(cpu, seed=1, moment_dtype="bfloat16"), **OPTIONS)
    load_state(run.optimizer, cpu.lib.load(str(SAMPLES / f"consolidated-v1.{cpu.name}")))
    assert_continues(run, **OPTIONS)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_version_1_distributed_checkpoint_loads(torch_cpu):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as dcp_state

    run = Run(torch_cpu, seed=1)
    template = {"optimizer": dcp_state.get_optimizer_state_dict(run.model, run.optimizer)}
    dcp.load(template, checkpoint_id=SAMPLES / "dcp-v1")
    dcp_state.set_optimizer_state_dict(run.model, run.optimizer, template["optimizer"])
    got = with_weights_of_step_7(run).train(range(7, 12)).everything()
    expected = Run(torch_cpu).train(range(12)).everything()
    del got["skipped"], expected["skipped"]  # which this format does not hold
    assert_same_bits(got, expected)


def test_the_version_1_pickles_of_an_optimizer_and_a_scaler_load(cpu):
    run = Run(cpu, seed=1)
    saved = pickle.loads((SAMPLES / f"run-v1-{cpu.name}.pickle").read_bytes())
    run.tensors, run.params, run.optimizer, run.scaler = saved
    assert_continues(run, **OPTIONS)


def test_the_version_1_pickle_of_an_fp8_model_loads(cpu):
    models = pickle.loads((SAMPLES / f"fp8-v1-{cpu.name}.pickle").read_bytes()), mlp(cpu)
    # The products are the framework's, so only the history of the input is the same on every CPU.
    train_fp8(cpu, models[1], range(3))
    saved, fresh = (state(cpu, model) for model in models)
    assert_same_bits(
        saved["0.input_quantizer.amax_history"], fresh["0.input_quantizer.amax_history"]
    )
    load_state_of = getattr(models[1], "set_state_dict", None) or models[1].load_state_dict
    load_state_of(models[0].state_dict())
    assert_same_bits(*(train_fp8(cpu, model, range(3, 6)) for model in models))
    assert_same_bits(*(state(cpu, model) for model in models))


def assert_serves(function, released):
    """Every call that fits the `released` arguments fits `function`, and means the same."""
    old = inspect.signature(eval(f"lambda {released}: 0")).parameters
    new = inspect.signature(function).parameters
    positional = [[p.name for p in ps.values() if p.kind < p.VAR_POSITIONAL] for ps in (old, new)]
    assert positional[1][: len(positional[0])] == positional[0], "the positional arguments differ"
    for name, argument in old.items():
        assert name in new, f"{name} is gone"
        assert argument.default in (argument.empty, new[name].default), f"{name} has a new default"
    for name in new.keys() - old.keys():
        optional = new[name].default is not new[name].empty
        assert optional or new[name].kind is new[name].VAR_KEYWORD, f"{name} is new and required"


@pytest.mark.parametrize("line", sorted({*(SAMPLES / "names-0.1.0.txt").read_text().splitlines()}))
def test_a_released_name_takes_its_released_arguments(line):
    path, called, arguments = line.partition("(")
    module, name = path.split(":")
    try:
        value = operator.attrgetter(name)(importlib.import_module(module))
    except ModuleNotFoundError as error:
        if error.name.startswith("twinstep"):
            raise
        missing(f"{error.name} is not installed")
    if called:
        assert_serves(value, arguments[:-1])


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda b, a=1, *, c=2: 0, "positional"),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, b=3, *, c=2: 0, "new default"),
        (lambda a, b=1, *, c=2, d: 0, "required"),
    ],
)
def test_a_changed_signature_is_noticed(changed, complaint):
    assert_serves(lambda a, b=1, e=0, *, c=2, d=0: 0, "a, b=1, *, c=2")
    with pytest.raises(AssertionError, match=complaint):
        assert_serves(changed, "a, b=1, *, c=2")


def test_the_released_operators_keep_their_schemas():
    torch = get_driver("torch").lib
    for schema in (SAMPLES / "operators-0.1.0.txt").read_text().splitlines():
        name = schema.partition("(")[0].removeprefix("twinstep::")
        assert str(getattr(torch.ops.twinstep, name).default._schema) == schema
