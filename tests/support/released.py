"""What a release leaves behind: saved samples, and a list of its public names.

The files in tests/samples were written by the functions here when their format was new. They are
never written again, because every later release must load them as they are.
"""

import importlib
import inspect
import os
import pickle
import pkgutil
import shutil
import warnings

import twinstep.trainers
from fp8_helpers import mlp, run
from helpers import ROOT, normal
from runs import Run

SAMPLES = ROOT / "tests" / "samples"
OPTIONS = {"moment_dtype": "bfloat16", "rounding_seed": 5}  # so that a lost seed changes the bits


def with_weights_of_step_7(run, **options):
    for name, tensor in Run(run.d, **options).train(range(7)).tensors.items():
        run.d.fw.assign(run.tensors[name].detach(), tensor.detach())
    run.scaler.load_state_dict(run.d.lib.load(str(SAMPLES / f"scaler-v1.{run.d.name}")))
    return run


def write_checkpoint(d, version, kind="Momentum"):
    path = SAMPLES / f"checkpoint-v{version}-{d.name}.safetensors"
    Run(d, kind=kind).train(range(7)).save(path)


def write_guarded(d, version):
    saved = Run(d, kind="Combined", guarded=True).train(range(7))
    saved.save(SAMPLES / f"checkpoint-v{version}-{d.name}.safetensors")
    d.lib.save(saved.optimizer.state_dict(), str(SAMPLES / f"combined-v{version}.{d.name}"))
    state = Run(d, guarded=True).train(range(7)).optimizer.state_dict()
    d.lib.save(state, str(SAMPLES / f"optimizer-v{version}.{d.name}"))


def write_scaler(d, version):
    state = Run(d).train(range(7)).scaler.state_dict()
    d.lib.save(state, str(SAMPLES / f"scaler-v{version}.{d.name}"))


def write_optimizer(d, version):
    state = Run(d).train(range(7)).optimizer.state_dict()
    d.lib.save(state, str(SAMPLES / f"optimizer-v{version}.{d.name}"))


def train_fp8(d, model, steps):
    for step in steps:
        results = run(d, model, normal((16, 16), step, 2), normal((16, 16), 50 + step, 0.01))
        d.ts.fp8.update_scales(model)
    return results


def write_pickles(d, version):
    saved, fp8_model = Run(d, **OPTIONS).train(range(7)), mlp(d)
    train_fp8(d, fp8_model, range(3))
    objects = {
        "run": (saved.tensors, saved.params, saved.optimizer, saved.scaler),
        "fp8": fp8_model,
    }
    for name, value in objects.items():
        (SAMPLES / f"{name}-v{version}-{d.name}.pickle").write_bytes(pickle.dumps(value, 4))


def sharded_run(d, seed=0):
    """Every rank gives the same gradients, so their mean is exact."""
    return Run(d, seed, kind="Distributed", **OPTIONS)


def write_shards(w, version):
    """Each of two ranks calls this."""
    saved = sharded_run(w.d).train(range(7))
    for name in (f"shard{w.rank}", "consolidated"):
        if name == "consolidated":
            saved.optimizer.consolidate_state_dict()
        if name != "consolidated" or w.rank == 0:
            w.d.lib.save(
                saved.optimizer.state_dict(), str(SAMPLES / f"{name}-v{version}.{w.d.name}")
            )


def write_distributed_checkpoint(d, version):
    """The folder that torch.distributed.checkpoint makes of our state dict."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    saved, name = Run(d).train(range(7)), f"dcp-v{version}"
    state = {"optimizer": get_optimizer_state_dict(saved.model, saved.optimizer)}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=name)  # a relative path, since the folder records it
    shutil.move(os.path.abspath(name), SAMPLES / name)


def arguments_of(function):
    """Each as "name", "name=default" or "*name", with a "*" before the keyword-only ones."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def public_names(module_name):
    """{qualified name: its arguments, or None if it is not called} for all that we define."""
    module, found = importlib.import_module(module_name), {}
    names = getattr(module, "__all__", ["fuse"])
    for name in names:
        value, path = getattr(module, name), f"{module_name}:{name}"
        if inspect.ismodule(value):
            found |= public_names(value.__name__)
            continue
        has_signature = inspect.isfunction(value) or (
            inspect.isclass(value) and not issubclass(value, Warning)
        )
        found[path] = arguments_of(value) if has_signature else None
        for owner in value.__mro__ if inspect.isclass(value) else ():
            for member in vars(owner) if owner.__module__.startswith("twinstep") else ():
                if not member.startswith("_"):
                    method = getattr(value, member)
                    is_method = inspect.isfunction(method)
                    found[f"{path}.{member}"] = arguments_of(method) if is_method else None
    return found


def write_names(version):
    modules = ["twinstep", "twinstep.torch", "twinstep.paddle"]
    for info in pkgutil.iter_modules(twinstep.trainers.__path__, "twinstep.trainers."):
        modules += [info.name] * hasattr(importlib.import_module(info.name), "fuse")
    found = {path: value for name in modules for path, value in public_names(name).items()}
    lines = [path if value is None else f"{path}({value})" for path, value in found.items()]
    (SAMPLES / f"names-{version}.txt").write_text("\n".join(sorted(lines)) + "\n")
    schemas = [str(op._schema) for op in twinstep.torch.ops.OPS.values()]
    (SAMPLES / f"operators-{version}.txt").write_text("\n".join(sorted(schemas)) + "\n")
