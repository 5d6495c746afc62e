"""The contract suite: what every kernel of every backend must compute, against float64.

for case in qruntime.testing.cases():
    outcome = qruntime.testing.check(case, "my_backend")
"""

from qruntime.testing._cases import Case, cases
from qruntime.testing._checks import Outcome, check

__all__ = ["Case", "Outcome", "cases", "check"]
