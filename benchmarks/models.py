"""Whole language models beside llama.cpp: tokens a second on a prompt, and then for single steps.

    python -m benchmarks.models MODEL [--depth 256] [--batch 8] [--busy 1]

MODEL is a name in zoo.py, which runs beside llama.cpp's Q4_0 of it, or a GGUF file, which runs in both. The contenders
take turns in one process, and each keeps its best round. It needs the bench extra.
"""

import argparse
import contextlib
import copy
import ctypes
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import llama_cpp
import torch

import qruntime as qr
from benchmarks import zoo
from qruntime._cli.common import table
from qruntime._engine.stopwatch import time_generate

STEPS = 32
SILENCE = llama_cpp.llama_log_callback(lambda level, text, user: None)

Contender = Callable[[], tuple[float, float]]


def timed(feed: Callable[[int, int], object], depth: int, batch: int = 1) -> tuple[float, float]:
    """`feed(begin, end)` gives the model those tokens."""
    start = time.perf_counter()
    feed(0, depth)
    middle = time.perf_counter()
    for position in range(depth, depth + STEPS):
        feed(position, position + 1)
    return batch * depth / (middle - start), batch * STEPS / (time.perf_counter() - middle)


def through_forward(model: Any, ids: torch.Tensor) -> Contender:
    cache = None

    def feed(begin: int, end: int) -> None:
        nonlocal cache
        cache = model(ids[:, begin:end], cache=cache if begin else None, logits_to_keep=1).cache

    return lambda: timed(feed, ids.shape[1] - STEPS, len(ids))


def through_generate(model: Any, ids: torch.Tensor) -> Contender:
    def run() -> tuple[float, float]:
        result = time_generate(model, ids[:, :-STEPS], STEPS + 1, eos_token_id=None, pad_token_id=0)
        return result.prompt_tokens_per_second, result.tokens_per_second or 0

    return run


def through_llama_cpp(file: str, ids: list[int], flash: bool) -> Contender:
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_batch, settings.flash_attn_type = len(ids) + 256, max(len(ids), 512), int(flash)
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    model = llama_cpp.llama_model_load_from_file(file.encode(), llama_cpp.llama_model_default_params())
    context = llama_cpp.llama_init_from_model(model, settings)

    def feed(begin: int, end: int) -> None:
        if not begin:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens = (ctypes.c_int32 * (end - begin))(*ids[begin:end])
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, end - begin)):
            raise RuntimeError("llama.cpp could not decode")
        llama_cpp.llama_synchronize(context)

    return lambda: timed(feed, len(ids) - STEPS)


def contenders(arguments: argparse.Namespace) -> dict[str, Contender]:
    is_gguf = arguments.model.endswith(".gguf")
    gguf = arguments.model if is_gguf else str(zoo.q4_0(arguments.model))
    model = qr.load(gguf if is_gguf else zoo.folder(arguments.model), dtype=torch.float32)
    if not is_gguf:
        qr.quantize_model(model, arguments.scheme, method="round")  # How the codes were chosen has no effect on speed.
    others = {"not optimized": copy.deepcopy(model)} if arguments.eager else {}
    print(f"{arguments.model}: {qr.optimize(model)}, {torch.get_num_threads()} threads")
    ids = torch.randint(100, model.config.vocab_size, (arguments.batch, arguments.depth + STEPS))
    found = {"forward": through_forward(model, ids[:1]), "generate": through_generate(model, ids[:1])}
    if arguments.batch > 1:
        found[f"forward, batch of {arguments.batch}"] = through_forward(model, ids)
    found |= {f"generate, {label}": through_generate(other, ids[:1]) for label, other in others.items()}
    return found | {
        f"llama.cpp, flash {flash}": through_llama_cpp(gguf, ids[0].tolist(), flash) for flash in (False, True)
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="smol", help=", ".join([*zoo.HUB, *zoo.SHAPED, "or a GGUF file"]))
    parser.add_argument("--scheme", default="w4a8")
    parser.add_argument("--depth", type=int, default=256, help="tokens in the prompt")
    parser.add_argument("--batch", type=int, default=1, help="also time so many sequences at once")
    parser.add_argument("--busy", type=int, default=0, help="processes that each hold a core meanwhile")
    parser.add_argument("--eager", action="store_true", help="also time the model without optimize")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    llama_cpp.llama_log_set(SILENCE, None)
    llama_cpp.llama_backend_init()
    runs = contenders(arguments)
    with contextlib.ExitStack() as spinners:
        for _ in range(arguments.busy):
            spinners.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        best = dict.fromkeys(runs, (0.0, 0.0))
        for _ in range(arguments.rounds):
            for label, run in runs.items():
                time.sleep(0.05)  # Lets the last contender's threads stop spinning.
                best[label] = tuple(map(max, best[label], run()))
    peer = [max(rates[phase] for label, rates in best.items() if "llama.cpp" in label) for phase in (0, 1)]
    rows = [
        (label, *(f"{a:.0f} ({a / b:.2f}x)" for a, b in zip(rates, peer, strict=True))) for label, rates in best.items()
    ]
    print(table(("tokens/s", "prompt", "steps"), rows))


if __name__ == "__main__":
    main()
