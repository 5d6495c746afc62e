"""Whole models beside transformers: tokens a second on a 256-token prompt, and then decoding with a cache.

    python benchmarks/models.py [MODEL ...] [--compile]

The contenders take turns in one process, and each keeps its best round.
"""

import argparse
import contextlib
import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import qruntime as qr
from qruntime._cli.common import table
from qruntime._cli.compiling import compiled_decoding
from qruntime._cli.decoding import generate

# What w4a8 must reach in eager mode, over the better of transformers' fp32 and bf16: prompt, decoding.
TARGETS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (1.4, 1.8),
    "ibm-granite/granite-3.1-1b-a400m-instruct": (1.6, 3.0),
}
PROMPT_TOKENS = 256


def measure(name: str, arguments: argparse.Namespace) -> None:
    fp32 = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours = copy.deepcopy(fp32)
    qr.quantize_model(ours, arguments.scheme, method="round")  # How the codes were chosen has no effect on speed.
    peers = {
        "transformers fp32": fp32,
        "transformers bf16": AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16),
    }
    contenders: dict[str, tuple[Any, dict[str, Any]]] = {label: (model, {}) for label, model in peers.items()}
    contenders["qruntime"] = (ours, {})
    prompt = torch.randint(100, fp32.config.vocab_size, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))

    def speeds(model: Any, options: dict[str, Any]) -> tuple[float, float]:
        run = generate(model, prompt, arguments.tokens, eos_token_id=None, pad_token_id=0, **options)
        return run.prompt_tokens_per_second, run.tokens_per_second or 0

    with contextlib.ExitStack() as stack:
        if arguments.compile:
            compiled = copy.deepcopy(ours)
            contenders["qruntime, compiled"] = (compiled, stack.enter_context(compiled_decoding(compiled)))
            speeds(*contenders["qruntime, compiled"])
        rounds = [
            {label: speeds(*contender) for label, contender in contenders.items()} for _ in range(arguments.rounds)
        ]
    best = {label: [max(r[label][phase] for r in rounds) for phase in (0, 1)] for label in contenders}
    baseline = [max(best[label][phase] for label in peers) for phase in (0, 1)]
    rows = [
        (label, *(f"{speed:.1f} ({speed / base:.2f}x)" for speed, base in zip(pair, baseline, strict=True)))
        for label, pair in best.items()
    ]
    if name in TARGETS and arguments.scheme == "w4a8":
        rows.append(("target", *(f"{target}x" for target in TARGETS[name])))
    print(f"{name}, {arguments.scheme}, {torch.get_num_threads()} threads\n{table(('', 'prompt', 'decoding'), rows)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TARGETS))
    parser.add_argument("--scheme", default="w4a8")
    parser.add_argument("--compile", action="store_true", help="also time decoding under torch.compile")
    parser.add_argument("--tokens", type=int, default=33, help="tokens to generate in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.models:
        measure(name, arguments)


if __name__ == "__main__":
    main()
