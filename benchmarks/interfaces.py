"""Every interface that users call, small and large, at one thread and two, beside what the machine could do.

    python -m benchmarks.interfaces [MODEL] [--only linear moe]

A case's limit is the longer of two times, both measured in the same run: that to read its bytes from memory, and that
for its multiply-adds at the int8 rate of oneDNN or FBGEMM. The shapes are ones that no kernel was tuned for.
"""

import argparse
import copy
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import peft
import torch
import transformers

import qruntime as qr
from benchmarks.kernels.contenders import torch_engine
from benchmarks.kernels.timing import cold_bytes, fastest_of
from benchmarks.servers import SERVE, running
from qruntime._cli.common import table

WEIGHTS, INPUTS, BYTES_PER_WEIGHT = "uint4-g64", "int8-g64", 4.5 / 8
NEW_TOKENS = 32


class Case(NamedTuple):
    size: str
    call: Callable[[], object]
    bytes: float
    multiply_adds: float = 0


def machine() -> tuple[float, float]:
    """Bytes read and multiply-adds, in a second."""
    stream, vector = torch.ones(cold_bytes() // 4096 // 4, 4096), torch.ones(4096)
    square = torch.randn(2048, 2048)
    matmuls = {engine: torch_engine(engine)(square, square, 1) for engine in ("onednn", "fbgemm")}
    best = fastest_of({"read": lambda: stream @ vector, "sum": stream.sum} | matmuls, 3)
    return stream.nbytes / min(best["read"], best["sum"]), 2048**3 / min(best[engine] for engine in matmuls)


def in_turn(call: Callable[..., object], *weights: torch.Tensor) -> Callable[[], object]:
    """Each call takes other copies of the weights, so that they come from memory."""
    count = min(cold_bytes() // sum(each.numel() // 2 for each in weights), 64)
    copies = itertools.cycle([[each.clone() for each in weights] for _ in range(count + 1)])
    return lambda: call(*next(copies))


def linear() -> Iterator[Case]:
    for rows, n, k in ((1, 5632, 2816), (7, 5632, 2816), (700, 5632, 2816)):
        call = functools.partial(qr.linear, torch.randn(rows, k), input_format=INPUTS)
        w = qr.quantize(torch.randn(n, k), WEIGHTS)
        yield Case(f"{rows} x {n} x {k}", in_turn(call, w), n * k * BYTES_PER_WEIGHT, rows * n * k)


def _grouped(rows: int, experts: int) -> torch.Tensor:
    return torch.randint(experts, (rows,)).bincount(minlength=experts).cumsum(0)


def grouped_gemm() -> Iterator[Case]:
    experts, n, k = 12, 1408, 1920
    w = qr.quantize(torch.randn(experts, n, k), WEIGHTS)
    for rows in (6, 900):
        ends = _grouped(rows, experts)
        call = functools.partial(qr.grouped_gemm, torch.randn(rows, k), group_list=ends, input_format=INPUTS)
        used = len(ends[ends > 0].unique())
        yield Case(f"{rows} rows", in_turn(call, w), used * n * k * BYTES_PER_WEIGHT, rows * n * k)


def quant_gmm() -> Iterator[Case]:
    experts, n, k = 12, 1408, 1920
    w, scale = torch.randint(-127, 128, (experts, k, n), dtype=torch.int8), torch.rand(experts, n)
    for rows in (6, 900):
        x, ends = torch.randint(-127, 128, (rows, k), dtype=torch.int8), _grouped(rows, experts)
        call = functools.partial(qr.quant_gmm, x, scale=scale, group_list=ends, output_dtype=torch.bfloat16)
        yield Case(f"{rows} rows", in_turn(call, w), len(ends[ends > 0].unique()) * n * k, rows * n * k)


def moe() -> Iterator[Case]:
    experts, hidden, inner, top = 24, 1280, 704, 6
    shapes = ((experts, 2 * inner, hidden), (experts, hidden, inner))
    weights, size = [qr.quantize(torch.randn(shape) / 50, WEIGHTS) for shape in shapes], 3 * hidden * inner
    for tokens in (1, 400):
        shares, ids = torch.rand(tokens, experts).topk(top)
        x = torch.randn(tokens, hidden)
        call = functools.partial(qr.moe, x, topk_ids=ids, topk_weights=shares, input_format=INPUTS)
        read = len(ids.unique()) * size * BYTES_PER_WEIGHT
        yield Case(f"{tokens} tokens", in_turn(call, *weights), read, tokens * top * size)


def quantize() -> Iterator[Case]:
    for shape in ((320, 704), (9000, 4160)):
        x = torch.randn(shape)
        yield Case(" x ".join(map(str, shape)), functools.partial(qr.quantize, x, WEIGHTS), x.nbytes)


class Model:
    """The interfaces of one language model, quantized to `w4a8` and saved in a folder."""

    def __init__(self, name: str, folder: str) -> None:
        self.folder, self.tokenizer = folder, qr.load_tokenizer(name)
        self.model: Any = qr.load(name, dtype=torch.float32)
        qr.quantize_model(self.model, "w4a8", method="round")
        qr.save(self.model, folder)
        self.eager = copy.deepcopy(self.model)
        qr.optimize(self.model)
        self.bytes = sum(each.nbytes for each in self.model.parameters())
        self.weights = self.model.num_parameters(exclude_embeddings=True)

    def case(self, call: Callable[[], object], prompt: int, steps: int = 1, sequences: int = 1) -> Case:
        size = f"{sequences} x {prompt} tokens" + f", then {steps}" * (steps > 1)
        # Decoding is bound by memory and prefill by arithmetic, so this understates their sum.
        return Case(size, call, steps * self.bytes, sequences * (prompt + steps - 1) * self.weights)

    def ids(self, *shape: int) -> torch.Tensor:
        return torch.randint(100, self.model.config.vocab_size, shape)

    def forward(self) -> Iterator[Case]:
        for tokens in (1, 900):
            yield self.case(functools.partial(self.model, self.ids(1, tokens), logits_to_keep=1), tokens)

    def generate(self) -> Iterator[Case]:
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        for sequences, tokens in ((1, 11), (5, 150)):
            call = functools.partial(self.model.generate, self.ids(sequences, tokens), **options)
            yield self.case(call, tokens, NEW_TOKENS, sequences)

    def pipeline(self) -> Iterator[Case]:
        pipe = transformers.pipeline("text-generation", self.model, tokenizer=self.tokenizer)
        settings = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        for words in (11, 600):
            yield self.case(functools.partial(pipe, " the" * words, generation_config=settings), words, NEW_TOKENS)

    def generate_batch(self) -> Iterator[Case]:
        def call(sequences: int) -> object:  # New prompts each time, or the prefix cache would have them.
            return self.model.generate_batch(
                self.ids(sequences, 30).tolist(), max_new_tokens=NEW_TOKENS, eos_token_id=-1
            )

        for sequences in (1, 24):
            yield self.case(functools.partial(call, sequences), 30, NEW_TOKENS, sequences)

    def serve(self) -> Iterator[Case]:
        def call(tokens: int) -> object:
            prompt, more = self.ids(tokens).tolist(), {"ignore_eos": True}
            return client.completions.create(model=name, prompt=prompt, max_tokens=NEW_TOKENS, extra_body=more)

        with running(*SERVE, self.folder, "--draft", "none") as (client, name):
            for tokens in (11, 600):
                yield self.case(functools.partial(call, tokens), tokens, NEW_TOKENS)

    def load(self) -> Iterator[Case]:
        yield Case("", functools.partial(qr.load, self.folder), self.bytes)

    def save(self) -> Iterator[Case]:
        with tempfile.TemporaryDirectory() as folder:
            yield Case("", functools.partial(qr.save, self.eager, folder), self.bytes)

    def lora_step(self) -> Iterator[Case]:
        model = peft.get_peft_model(copy.deepcopy(self.eager), peft.LoraConfig(target_modules="all-linear")).train()

        @torch.enable_grad()
        def step(ids: torch.Tensor) -> None:
            model(ids, labels=ids).loss.backward()

        for tokens in (16, 200):
            yield Case(
                f"{tokens} tokens",
                functools.partial(step, self.ids(1, tokens)),
                2 * self.bytes,
                2 * tokens * self.weights,
            )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", metavar="INTERFACE")
    arguments = parser.parse_args()
    rows: dict[tuple[str, str], list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        m = Model(arguments.model, folder)
        interfaces = [linear, grouped_gemm, quant_gmm, moe, quantize, m.forward, m.generate, m.pipeline]
        interfaces += m.generate_batch, m.serve, m.load, m.save, m.lora_step
        for threads in (1, 2):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            read, multiply = machine()
            print(f"{threads} threads read {read / 1e9:.1f} GB/s, and multiply at {multiply / 1e9:.0f} GMAC/s")
            for interface in (each for each in interfaces if each.__name__ in (arguments.only or [each.__name__])):
                for case in interface():
                    limit = max(case.bytes / read, case.multiply_adds / multiply)
                    seconds = fastest_of({"": case.call}, 5 if limit < 0.003 else 1)[""]
                    cells = f"{seconds * 1e3:.4g}", f"{limit / seconds:.0%}"
                    rows.setdefault((interface.__name__, case.size), []).extend(cells)
    header = ("interface", "size", "1 thread: ms", "of the limit", "2 threads: ms", "of the limit")
    print(table(header, [(*key, *cells) for key, cells in rows.items()]))


if __name__ == "__main__":
    main()
