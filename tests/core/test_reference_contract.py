import pytest

from qruntime.testing import cases, check

SAMPLE = cases()
REST = [pytest.param(case, marks=pytest.mark.full) for case in cases(full=True)]


@pytest.mark.parametrize("case", SAMPLE + REST, ids=str)
def test_reference_meets_the_contract(case):
    outcome = check(case, "reference")
    assert outcome.status == "passed", outcome.detail
