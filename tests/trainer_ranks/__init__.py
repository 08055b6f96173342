"""Cases that run a trainer on several ranks."""

import pytest

from ranks.launch import cases_of, launch


def launched_tests(framework, size, module):
    """A test for each case of the module. They share one launch."""

    ranks = []

    @pytest.mark.parametrize("case", cases_of(module))
    def test(tmp_path_factory, case):
        if not ranks:
            ranks.extend(launch(framework, size, module, tmp_path_factory.mktemp("ranks"), 480))
        for rank, (_, _, report) in enumerate(ranks):
            if report.get(case):
                pytest.fail(f"rank {rank}: {report[case]}", pytrace=False)
        for code, log, report in ranks:
            if case not in report:
                pytest.fail(f"it did not get this far (exit {code}):\n{log[-300:]}", pytrace=False)

    return test
