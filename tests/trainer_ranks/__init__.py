"""Cases that run a trainer on several ranks."""

import pytest

from helpers import once
from ranks.launch import assert_passed, cases_of, launch


def launched_tests(framework, size, module):
    """A test for each case of the module. They share one launch."""

    def run(folder):
        return launch(framework, size, module, folder, 480)

    @pytest.mark.parametrize("case", cases_of(module))
    def test(tmp_path_factory, case):
        _, ranks = once(tmp_path_factory, f"{framework}-{size}-{module}", run)
        assert_passed(ranks, case)

    return test
