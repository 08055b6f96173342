"""`help()` explains our keywords."""

import inspect
import pydoc

import twinstep
from helpers import run_python
from twinstep.core import keywords


def entries(public):
    """What `help()` prints for each argument, by its name."""
    text = pydoc.getdoc(public).partition(keywords._HEADING)[2]
    return [entry.split(": ", 1) for entry in text.split("\n\n")[1:]]


def unexplained(public):
    parameters = inspect.signature(public).parameters.values()
    needed = {
        parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY
    }
    return needed - dict(entries(public)).keys()


def publics(*modules):
    found = [getattr(module, name) for module in modules for name in module.__all__]
    return [each for each in found if callable(each)]


def test_every_keyword_of_every_public_name_is_explained_once(cpu):
    for public in [twinstep.patch, *publics(cpu.ts, cpu.ts.fp8)]:
        assert not unexplained(public), public
        names = [name for name, _ in entries(public)]
        assert names == [name for name in inspect.signature(public).parameters if name in names]


def test_a_keyword_without_an_entry_is_noticed():
    def patch(*, fuse=True, novel=None):
        """Has one keyword that nothing explains."""

    keywords.explain({"__all__": ["patch"], "patch": patch})
    assert unexplained(patch) == {"novel"}


def test_a_keyword_with_two_meanings_gets_the_right_one(cpu):
    ts = cpu.ts
    for keyword, public, words in [
        ("process_group", ts.FusedAdamW, "different parameters"),
        ("process_group", ts.DistributedFusedAdam, "data-parallel"),
        ("process_group", ts.fp8.update_scales, "reduce_amax"),
        ("split", ts.FusedMuon, "orthogonalized"),
        ("split", ts.load_checkpoint, "the file's"),
    ]:
        assert words in dict(entries(public))[keyword]
    assert "eps" not in dict(entries(ts.FusedMuon))  # That entry is the clip's.


def test_the_package_imports_without_docstrings():
    run_python("-OO", "-B", "-c", "import twinstep; assert twinstep.patch.__doc__ is None")
