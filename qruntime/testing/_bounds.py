"""An exact result with the error that rounding can explain, and the comparison of a kernel's result with it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bounded:
    """A value in float64 on the CPU, and how far from it a correct kernel may be."""

    value: Tensor
    worst: Tensor
    """The error if every rounding is as large as it can be, and all fall the same way. No element may pass it."""
    spread: Tensor
    """The error if they are as large but independent, so that their squares add. The whole result may not pass it."""

    @staticmethod
    def within(value: Tensor, error: Tensor | float = 0.0) -> "Bounded":
        """For an error that is not a sum of many."""
        error = torch.zeros_like(value) + error
        return Bounded(value, error, error)

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Bounded":
        return Bounded(rearrange(self.value), rearrange(self.worst), rearrange(self.spread))

    def rounded(self, size: float, times: int = 1, smallest_normal: float = 0.0) -> "Bounded":
        """After more roundings, each of this relative size."""
        worst = self.worst + times * size * (self.value.abs() + self.worst).clamp(min=smallest_normal)
        one = size * (self.value.abs() + self.spread).clamp(min=smallest_normal)
        return Bounded(self.value, worst, self.spread.hypot(times**0.5 * one))


def assert_within(found: Tensor, expected: Bounded) -> None:
    """Raise an AssertionError unless each element, and the result as a whole, is as close as rounding explains."""
    if found.shape != expected.value.shape:
        raise AssertionError(f"expected the shape {expected.value.shape}, got {found.shape}")
    values = found.cpu().double()
    _assert_each_element(values, expected, torch.finfo(found.dtype).max if found.is_floating_point() else torch.inf)
    _assert_whole(values, expected)


def assert_result(found: Tensor, expected: Bounded, dtype: torch.dtype) -> None:
    """The same for what a kernel returned, which it has rounded once more, to `dtype`."""
    if found.dtype != dtype:
        raise AssertionError(f"expected a {dtype} result, got {found.dtype}")
    if not found.is_contiguous():
        raise AssertionError("the result is not contiguous")
    if dtype.is_floating_point:
        expected = expected.rounded(torch.finfo(dtype).eps / 2, smallest_normal=torch.finfo(dtype).smallest_normal)
    assert_within(found, expected)


def _assert_each_element(values: Tensor, expected: Bounded, largest: float) -> None:
    """Where the exact result is not finite, the kernel's must not be either."""
    overflows = values.isinf() & (expected.value.abs() + expected.worst > largest)
    close = ((values - expected.value).abs() <= expected.worst) | overflows
    wrong = ~torch.where(expected.value.isfinite(), close, ~values.isfinite())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} values are wrong; at {at}, "
            f"got {values[at]:.9g} for {expected.value[at]:.9g} +- {expected.worst[at]:.3g}"
        )


def _assert_whole(values: Tensor, expected: Bounded) -> None:
    """The root mean square of the errors, each as a share of its own spread, so that no large row hides the others.

    A rounding to nearest is about 0.4 of its greatest size, so a correct kernel stays well below 1. The limit adds
    three standard deviations of the root mean square of n samples of size 1.
    """
    shares = (values - expected.value) / torch.minimum(expected.spread, expected.worst)
    shares = shares[shares.isfinite()]  # The others have to be exact, or not finite, and were checked one by one.
    if shares.numel():
        size, limit = float(shares.square().mean().sqrt()), 1 + 3 / (2 * shares.numel()) ** 0.5
        if size > limit:
            raise AssertionError(
                f"the values are wrong as a whole: their error is {size / limit:.3g} times what rounding explains"
            )
