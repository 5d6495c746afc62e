"""Predict how a step scales to more cores than this machine has, from the jobs that its plan makes for them.

    python -m benchmarks.scaling

The kernels are told of a pool of 16 or 64 threads, of which only the caller ever comes. So each job is cut into tasks
as it would be there, and takes its time on one thread. The prediction leaves out the limit that memory sets.
"""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers

import qruntime as qr
from qruntime._cli.common import table
from qruntime._families import family_of
from qruntime._optimize.language_model import LanguageModel
from qruntime._program import Span
from qruntime._tensor.qtensor import wrap
from qruntime_cpu import _native, threads

# One layer of each, since all are alike. The second has the sizes of Qwen3.5-35B-A3B's experts.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "8B": ("llama", dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)),
    "256 experts": (
        "qwen3_moe",
        dict(hidden_size=2048, head_dim=128, num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512),
    ),
}
STEPS = {"decode": (1, 1), "decode, 16 users": (16, 1), "prefill": (1, 512)}
"""Sequences, and new tokens for each."""
PAST = 2048
BARRIER_NANOSECONDS = 2000  # A guess at what it takes many threads to start and end a job.


class Job(NamedTuple):
    threads: int
    tasks: int
    estimate: float
    """The planner's, in nanoseconds for one thread. It is the same in every run."""
    nanoseconds: float

    @property
    def longest_share(self) -> float:
        """Of its tasks, that one thread takes."""
        return math.ceil(self.tasks / self.threads) / self.tasks


def one_layer(name: str) -> LanguageModel:
    family, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(family, vocab_size=64, num_hidden_layers=1, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.to_empty(device="cpu")
    for layer in model.modules():
        for word, weight in layer.named_parameters(recurse=False):
            if weight.numel() > 1 << 20:
                row = torch.randn(weight.shape[-1], dtype=weight.dtype) / 50
                packed = qr.quantize(row.expand_as(weight), "uint4-g64")._contents.packed
                values = wrap(packed, weight.dtype, input_format=qr.Format.parse("int8-g64"))
            else:
                values = torch.randn_like(weight) / 50
            setattr(layer, word, torch.nn.Parameter(values, requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return LanguageModel(model, family_of(model))


@contextlib.contextmanager
def pool_of(count: int) -> Iterator[None]:
    number, address = ctypes.c_int64, ctypes.c_void_p
    task = ctypes.CFUNCTYPE(None, number, number, address)

    def count_threads(result: Any) -> int:
        result[0] = count
        return 0

    functions = (
        ctypes.CFUNCTYPE(ctypes.c_int32, number, number, number, task, address)(lambda *_: 1),  # It fails.
        ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32))(count_threads),
    )
    _native.use_threads(0, *(ctypes.cast(each, address).value for each in functions))
    try:
        yield
    finally:
        threads.borrow_torch_threads.__wrapped__()


def step_of(model: LanguageModel, sequences: int, tokens: int) -> Callable[[], object]:
    store, rows = model.new_store(), sequences * tokens
    spans = [Span(store.blank(PAST, 0), tokens, 1) for _ in range(sequences)]
    for memory in store.memories.values():
        memory.tensor.zero_()
    inputs = {"input_ids": torch.arange(rows).unsqueeze(1) % 64, "positions": torch.full((rows, 1), PAST)}
    return lambda: model.run(store, spans, inputs)


def jobs_of(step: Callable[[], object], count: int) -> list[Job]:
    with pool_of(count):
        _native.record_jobs(True)
        try:
            step()
        finally:
            jobs = _native.record_jobs(False)
    return [Job(*each) for each in jobs if each[1]]


def speedup(jobs: Sequence[Job], times: Sequence[float]) -> float:
    """Over one thread, if the jobs take one so long."""
    spans = (time * job.longest_share + BARRIER_NANOSECONDS * (job.threads > 1) for job, time in zip(jobs, times))  # noqa: B905
    return sum(times) / sum(spans)


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for name in MODELS:
        model = one_layer(name)
        for label, shape in STEPS.items():
            step, found = step_of(model, *shape), []
            for count in (16, 64):
                runs = [jobs_of(step, count) for _ in range(3)]
                times = [min(job.nanoseconds for job in same) for same in zip(*runs, strict=True)]
                found.append(f"{speedup(runs[0], times):.0f}x")
            serial = sum(time for job, time in zip(runs[0], times, strict=True) if job.threads == 1) / sum(times)
            rows.append((name, label, *found, f"{serial:.2%}"))
    print(table(("model", "step", "16 threads", "64 threads", "serial share"), rows))


if __name__ == "__main__":
    main()
