"""The contract suite: what every kernel of every backend must compute, against float64.

`qruntime check-backend NAME` runs it from the command line. In a backend's own tests:

    @pytest.mark.parametrize("case", qruntime.testing.cases(), ids=str)
    def test_contract(case):
        outcome = qruntime.testing.check(case, "my_backend")
        assert outcome.status != "failed", outcome.detail
"""

from qruntime.testing._cases import Case, cases
from qruntime.testing._checks import Outcome, check

__all__ = ["Case", "Outcome", "cases", "check"]
