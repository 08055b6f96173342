"""Cases that run a trainer on several ranks."""

import pytest

from ranks.launch import assert_passed, cases_of, launch


def launched_tests(framework, size, module):
    """A test for each case of the module. They share one launch."""

    ranks = []

    @pytest.mark.parametrize("case", cases_of(module))
    def test(tmp_path_factory, case):
        if not ranks:
            ranks.extend(launch(framework, size, module, tmp_path_factory.mktemp("ranks"), 480))
        assert_passed(ranks, case)

    return test
