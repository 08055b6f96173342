"""The tree keeps the shape that docs/architecture.md describes."""

import ast
import re

import pytest

from helpers import ROOT, run_python

PACKAGE = ROOT / "py" / "twinstep"
# Each may import from itself, and from those before it.
LAYERS = [
    *("_core", "core.old_formats", "core.keywords"),
    *("core.checks", "core.atomic", "core.framework", "core.notices", "core.gradients"),
    *("core.memory", "core.spikes", "core.stability", "core.matrices"),
    *("core.step", "core.zero", "core.in_backward", "core.optimizer", "core.combined", "core.ema"),
    *("core.scaler", "core.checkpoint", "core.fp8"),
    "core.patch",
    *("torch", "paddle", "trainers", "tools", "__main__"),
]


def layer_of(module):
    return next((x for x in LAYERS if f"{module}.".startswith(f"twinstep.{x}.")), None)


def wrong_imports(module, source):
    own = layer_of(module)
    allowed = set(LAYERS[: LAYERS.index(own) + 1]) - {"torch" if own == "paddle" else None}
    outside = {"torch", "paddle"} - {own} if own.startswith(("core", "torch", "paddle")) else ()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (start + alias.name for alias in node.names):
                if layer_of(name) not in {None, *allowed} or name.split(".")[0] in outside:
                    yield f"{module} imports {name}"


def test_imports_point_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        if path not in (PACKAGE / "__init__.py", PACKAGE / "core" / "__init__.py"):
            module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
            wrong += wrong_imports(module, path.read_text())
    assert not wrong


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("twinstep.core.step.plan", "from twinstep.core import optimizer"),
        ("twinstep.core.step.plan", "import torch"),
        ("twinstep.paddle.clip", "from twinstep.torch.clip import grad_norm"),
    ],
)
def test_an_import_that_points_up_or_across_is_noticed(module, line):
    assert list(wrong_imports(module, line))


def test_the_arithmetic_includes_nothing_above_it():
    math = ROOT / "common_csrc" / "math"
    for header in math.rglob("*.h"):
        for name in re.findall(r'#include "(.*)"', header.read_text()):
            path = (header.parent / name).resolve()
            assert path.is_relative_to(math) or path.match("twinstep*.h"), header


# A file, a piece of it, that piece with a mistake, and the code of the error that mypy must give.
MISTAKES = [
    (
        "core/step/engine.py",
        "request.options.capturable",
        "request.options.captureable",
        "attr-defined",
    ),
    ("torch/optimizer/sgd.py", "def _check_defaults", "def _check_default", "misc"),
    ("paddle/optimizer/base.py", "def clear_grad", "def clear_grads", "misc"),
    (
        "core/zero/shards.py",
        "engine.step(request, grads,",
        "engine.step(grads, request,",
        "arg-type",
    ),
]


def test_mypy_catches_a_misspelt_attribute_a_misspelt_override_and_swapped_arguments(tmp_path):
    options = []
    for number, (name, right, wrong, _) in enumerate(MISTAKES):
        source, planted = (PACKAGE / name).read_text(), tmp_path / f"{number}.py"
        assert right in source
        planted.write_text(source.replace(right, wrong, 1))
        options += ["--shadow-file", f"py/twinstep/{name}", planted]
    result = run_python("-m", "mypy", "--cache-dir", tmp_path, *options, check=False, cwd=ROOT)
    for name, _, _, code in MISTAKES:
        assert re.search(rf"{name}:\d+: error: .*\[{code}\]", result.stdout), result.stdout
