import sys

import torch  # noqa: F401  Loads torch_npu, if that is on the path.

# `make check-ascend` runs these, in a process that has torch_npu.
collect_ignore = [] if "torch_npu" in sys.modules else ["with_torch_npu"]
