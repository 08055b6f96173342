"""The documents' code samples and the docstrings' examples run, and their links lead somewhere."""

import doctest
import importlib
import pkgutil
import re

import pytest

from doc_samples import MANUAL, PAGES, blocks, run_sample, samples
from helpers import ROOT, need_module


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
