"""torchtitan. The cases are in tests/trainer_ranks."""

import importlib
import sys

import pytest

from trainer_ranks import launched_tests

torchtitan = pytest.importorskip("torchtitan", reason="`make trainers-test` installs it")

test_on_two_ranks = launched_tests("torch", 2, "trainer_ranks.titan_cases")


def test_a_version_before_its_configurable_optimizers_is_refused(monkeypatch):
    monkeypatch.setattr(torchtitan, "__version__", "0.3.0")
    monkeypatch.delitem(sys.modules, "twinstep.trainers.torchtitan")
    with pytest.raises(NotImplementedError, match=r"needs torchtitan 0\.4 or later"):
        importlib.import_module("twinstep.trainers.torchtitan")
