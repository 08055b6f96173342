import contextlib
import functools
import gc
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

import twinstep
from twinstep.tools import drivers, reference

ROOT = Path(__file__).resolve().parents[2]
# Where a fresh interpreter finds this twinstep and the tests' helpers.
PYTHONPATH = os.pathsep.join(
    map(str, [Path(twinstep.__file__).parents[1], ROOT / "tests", ROOT / "tests" / "support"])
)
INF, NAN = float("inf"), float("nan")
KINDS = ("AdamW", "SGD", "Momentum", "Lion")  # a class for each update rule, and plain SGD

# At the default of 700, a fifth of the time to import a framework goes into collecting garbage.
gc.set_threshold(50_000)


def missing(reason):
    """Skips a test on a developer's machine. CI must have everything but a GPU."""
    if os.environ.get("TWINSTEP_TEST_EVERYTHING"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need_module(name):
    if importlib.util.find_spec(name) is None:
        missing(f"{name} is not installed")
    return importlib.import_module(name)


def need_tool(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def need_paddle(d, version, reason):
    """Skips a test of something that an older Paddle, as in `make compat`, lacks itself."""
    if d.name == "paddle" and tuple(map(int, d.lib.__version__.split(".")[:2])) < version:
        pytest.skip(f"in Paddle {d.lib.__version__}, {reason}")


_driver = functools.cache(drivers.driver)


def get_driver(name, device="cpu"):
    if name not in drivers.installed():
        missing(f"{name} is not installed")
    if device != "cpu" and not _driver(name).gpu_names():
        (pytest.fail if os.environ.get("TWINSTEP_TEST_GPU") else pytest.skip)("there is no GPU")
    return _driver(name, device)


def array(values, dtype="float32"):
    return reference.narrow(values, dtype)


def normal(shape, seed=0, std=0.1, dtype="float32"):
    return array(np.random.default_rng(seed).normal(0, std, shape), dtype)


def with_grads(d, *grads):
    """Zero weights that have these gradients."""
    arrays = [g if isinstance(g, np.ndarray) else array(g) for g in grads]
    params = [d.parameter(np.zeros_like(g)) for g in arrays]
    d.set_grads(params, arrays)
    return params


def values(d, tensor):
    """As Python numbers."""
    return reference.widen(d.numpy(tensor)).tolist()


def assert_same_bits(actual, expected):
    """Of arrays, or of lists and dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for a, e in zip(actual, expected, strict=True):
            assert_same_bits(a, e)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        both_nan = np.isnan(expected) if expected.dtype.kind == "f" else False
        assert np.all(both_nan | (np.signbit(actual) == np.signbit(expected))), (
            "zeros differ in sign"
        )


def snapshot(d, optimizer, params):
    """Everything that a step may change."""
    return [{"weight": d.numpy(p), **d.state(optimizer, p)} for p in params]


class Wrapper:
    """Around an optimizer, as trainers put one."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def relative_error(actual, expected):
    actual, expected = (np.concatenate([np.ravel(x) for x in xs]) for xs in (actual, expected))
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


def load_state(optimizer, state):
    optimizer.load_state_dict(state) if hasattr(
        optimizer, "param_groups"
    ) else optimizer.set_state_dict(state)


def run_python(*arguments, env=(), timeout=300, check=True, **options):
    """In a fresh interpreter that imports this twinstep and the tests' helpers."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": PYTHONPATH} | dict(env),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def stock_scalers(d):
    """Yields a function that makes a stock scaler that is on.

    Paddle's is so only on a GPU and with float16, and it cannot print its scale with NumPy 2.4.
    """
    if d.name == "torch":
        yield lambda: d.lib.amp.GradScaler("cpu", 256.0, growth_interval=2)
        return
    module = d.lib.amp.grad_scaler
    place = type("Place", (), {"is_gpu_place": lambda self: True})()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_dygraph_tracer", lambda: type("T", (), {"_expected_place": place}))
        patch.setattr(module, "float", lambda x: np.asarray(x).item(), raising=False)
        patch.setattr(module.amp_global_state(), "amp_dtype", "float16")
        yield lambda: d.lib.amp.GradScaler(True, 256.0, incr_every_n_steps=2)


def once(tmp_path_factory, name, work):
    """Calls `work(folder)` once in a run, however many workers ask for it by this name.

    Returns the folder and the result, as JSON gives it back.
    """
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with filelock.FileLock(root / f"{name}.lock"):
        if not (record := root / f"{name}.json").exists():
            folder = tmp_path_factory.mktemp(name)
            record.write_text(json.dumps([str(folder), work(folder)]))
        folder, result = json.loads(record.read_text())
    return Path(folder), result


def optimizer_of(d, params, kind="AdamW", combined=False, matrices=None, **options):
    """With `combined`, it is the only member of a CombinedOptimizer, which gets the guards.

    Muon is combined with an AdamW if there are vectors, or other `matrices` than all.
    """
    parts = [(params, kind)]
    if kind == "Muon":
        params = list(params)
        taken = {id(p) for p in matrices or params if p.ndim == 2}
        parts = [
            ([p for p in params if (id(p) in taken) == (k == kind)], k) for k in (kind, "AdamW")
        ]
        parts = [part for part in parts if part[0]]
    if not combined and len(parts) == 1:
        return d.optimizer(params, kind, **options)
    guards = {name: options.pop(name, None) for name in ("grad_clip", "skip_spikes")}
    return d.ts.CombinedOptimizer([d.optimizer(*part, **options) for part in parts], **guards)
