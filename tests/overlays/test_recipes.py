"""The manual's recipes that need DeepSpeed or PEFT."""

import importlib.util

import pytest

from doc_samples import run_sample, samples

if importlib.util.find_spec("deepspeed") is None or importlib.util.find_spec("peft") is None:
    pytest.skip("`make trainers-test` installs DeepSpeed and PEFT", allow_module_level=True)

# On a CPU DeepSpeed would first compile an all-reduce of its own, for minutes. gloo does as well.
WITH_GLOO = "import deepspeed\ndeepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"


@pytest.mark.parametrize("code", samples(overlaid=True))
def test_a_recipe_runs(code, tmp_path, monkeypatch):
    run_sample(code.replace("import deepspeed\n", WITH_GLOO), tmp_path, monkeypatch)
