"""The documents' code samples and the docstrings' examples run, and their links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
import shlex

import pytest

from doc_samples import MANUAL, PAGES, blocks, run_sample, samples
from helpers import ROOT, need_module, run_python


@pytest.mark.parametrize("code", samples(overlaid=False))
def test_a_sample_runs(code, tmp_path, monkeypatch):
    run_sample(code, tmp_path, monkeypatch)


def test_the_key_for_paddledetection_starts_the_patch(paddle_cpu):
    d, yaml = paddle_cpu, need_module("yaml")
    (text,) = blocks(ROOT / "docs" / "paddle.md", "yaml")
    layer = d.lib.nn.Linear(8, 8)
    with yaml.load(text, yaml.Loader)["twinstep"] as patch:  # That is PaddleDetection's loader.
        layer(d.lib.ones([8])).sum().backward()
        d.lib.optimizer.Momentum(parameters=layer.parameters()).step()
    assert "moment_dtype='int8'" in str(patch.report)


def test_the_class_path_for_litgpt_and_mmengine_makes_our_optimizer(torch_cpu):
    """Both import the class by its path, and call it with the parameters and the keywords."""
    d, page = torch_cpu, ROOT / "docs" / "torch.md"
    (text,) = blocks(page, "yaml")
    litgpt = need_module("yaml").safe_load(text)["optimizer"]
    mmengine = eval(re.search(r"`optimizer=(dict\(.*?\))`", page.read_text())[1])
    for path, keywords in (litgpt.values(), (mmengine.pop("type"), mmengine)):
        weight = d.lib.zeros(64, dtype=d.lib.bfloat16, requires_grad=True)
        optimizer = pkgutil.resolve_name(path)([weight], **keywords)
        weight.sum().backward()
        optimizer.step()
        assert isinstance(optimizer, d.ts.FusedAdamW)
        assert (weight < 0).all()


def run_commands():
    """Those of the first pages that start a script. tests/unedited has the launchers."""
    names = "README.md", "README.zh-CN.md", "docs/torch.md", "docs/paddle.md"
    text = "\n".join((ROOT / name).read_text(encoding="utf-8") for name in names)
    return sorted(set(re.findall(r"python (-m twinstep run --[^`\n]*)", text)))


@pytest.mark.parametrize("command", run_commands())
def test_a_run_command_gives_its_script_the_options(command, tmp_path):
    arguments = shlex.split(command)
    script = tmp_path / next(word for word in arguments if word.endswith(".py"))
    script.parent.mkdir(exist_ok=True)
    script.write_text("import twinstep.core.patch as p\nprint(p.PatchOptions.inherited())")
    given = run_python(*arguments, cwd=tmp_path).stdout
    assert ("int8" in given) == ("--moment-dtype int8" in command)
    assert ("SpikeRule(" in given) == ("--skip-spikes" in command)


def test_the_manual_stays_short():
    """Words are counted as by `wc -w`. To add some, first cut what the code or its errors say."""
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in MANUAL}
    assert sum(words.values()) <= 19_000, words


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in MANUAL[1:] if page.name not in readme]


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("py/**/*.py"), *ROOT.glob("common_csrc/**/*.h")]
    named = {page for s in sources for page in re.findall(r"docs/[\w-]+\.md", s.read_text())}
    assert named
    assert not [page for page in named if not (ROOT / page).exists()]


def test_the_docstring_examples(cpu):
    results = [
        doctest.testmod(importlib.import_module(module.name))
        for module in pkgutil.walk_packages(cpu.ts.__path__, f"{cpu.ts.__name__}.")
    ]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
