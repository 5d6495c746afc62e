"""Error compensation on a device that has no `cholesky_ex`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qruntime._accuracy import feedback


def hessian(size):
    x = torch.randn(size // 2 + 1, size) + 0.5  # Fewer samples than columns, so only the shrinkage makes it definite.
    return x.T @ x


@pytest.mark.parametrize("size", [1, 64, 203])
def test_the_factor_from_products_gives_the_same_feedback(monkeypatch, size):
    matrix = feedback.regularized(hessian(size), 0.05)
    order = feedback.falling_order(matrix.diagonal())
    expected = feedback.Feedback.from_hessian(matrix, order)
    monkeypatch.setattr(feedback, "cholesky", feedback._cholesky_from_matmuls)
    found = feedback.Feedback.from_hessian(matrix, order)
    torch.testing.assert_close(vars(found), vars(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("place", "pivot"), [(0, -1.0), (70, 0.0), (99, 0.0), (99, torch.nan)])
def test_a_matrix_that_is_not_positive_definite_has_no_factor(place, pivot):
    matrix = torch.eye(100)
    matrix[place, place] = pivot
    assert feedback._cholesky_from_matmuls(matrix) is None


def test_another_device_factors_by_itself_and_is_read_once():
    names = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return True if "local_scalar" in str(func) else func(*args, **(kwargs or {}))

    with Watch():
        assert feedback.cholesky(torch.empty(3, 3, device="meta")).is_meta
    assert not any("linalg" in name or "to_copy" in name for name in names)
    assert sum("local_scalar" in name for name in names) == 1
