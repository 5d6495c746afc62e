"""Generate text with a transformers model, and see how fast and on which kernels."""

import collections
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qruntime._dispatch.selection import describe
from qruntime._ops.moe import moe_problem
from qruntime._ops.products import product_problem
from qruntime._ops.registration import from_arguments
from qruntime._torch_internals import TorchDispatchMode


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    prompt_tokens_per_second: float
    tokens_per_second: float | None
    """None if the first token was the last."""


class _Stopwatch:
    """A streamer that notes when the prompt and each token arrive, and passes them on."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.streamer:
            self.streamer.put(tokens)

    def end(self) -> None:
        if self.streamer:
            self.streamer.end()


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, max_new_tokens: int, streamer: Any = None, **options: Any) -> Generation:
    """Greedy decoding of one prompt `[1, length]`."""
    watch = _Stopwatch(streamer)
    ids = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        streamer=watch,
        **options,
    )
    start, first, *later = watch.times
    rate = len(later) / (later[-1] - first) if later else None
    return Generation(ids[0, prompt.shape[1] :].tolist(), prompt.shape[1] / (first - start), rate)


class KernelLog(TorchDispatchMode):
    """Counts the products that run while it is entered, by backend, kernel and formats."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: collections.Counter[tuple[str, str, str, str, str | None]] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ops = torch.ops.qruntime
        if func is ops.packed_linear.default:
            problem = product_problem(args[0], from_arguments(*args[1:4]), *args[4:])
        elif func is ops.packed_grouped_gemm.default:
            bias, input_format, input_scale, out_dtype, _, list_type = args[4:]
            problem = product_problem(
                args[0], from_arguments(*args[1:4]), bias, input_format, input_scale, out_dtype, list_type
            )
        elif func is ops.packed_moe.default:
            problem = moe_problem(args[0], from_arguments(*args[1:4]), from_arguments(*args[4:7]), *args[7:])
        else:
            return func(*args, **kwargs or {})
        chosen, inputs = describe(problem), problem.input_format
        self.calls[problem.op, chosen.backend, chosen.kernel, problem.format.name, inputs.name if inputs else None] += 1
        return func(*args, **kwargs or {})

    def as_records(self) -> list[dict[str, Any]]:
        names = ("op", "backend", "kernel", "weights", "inputs")
        return [dict(zip(names, key, strict=True), calls=calls) for key, calls in self.calls.most_common()]
