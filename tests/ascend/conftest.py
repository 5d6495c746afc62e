import sys

import torch  # noqa: F401  Loads torch_npu, if that is on the path.

from tests.ascend import vendor_models

if "torch_npu" in sys.modules:  # As in `make check-ascend`.
    _library = vendor_models.install()
else:
    collect_ignore = ["with_torch_npu"]
