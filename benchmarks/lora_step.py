"""The time of one LoRA training step, forward and backward, on a quantized language model and on the fp32 one.

python -m benchmarks.lora_step [MODEL] [--tokens 256]
"""

import argparse
import copy
import functools

import peft
import torch

import qruntime as qr
from benchmarks.kernels.timing import fastest_of
from qruntime._cli.common import table

SCHEMES = ("w4a8", "w4a16", "nf4", "w8a8")


def step(model: torch.nn.Module, ids: torch.Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids).loss.backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    floats = qr.load(arguments.model, dtype=torch.float32)
    models = {name: copy.deepcopy(floats) for name in ("fp32", *SCHEMES)}
    for scheme in SCHEMES:
        qr.quantize_model(models[scheme], scheme, method="round")
    ids = torch.randint(floats.config.vocab_size, (1, arguments.tokens))
    tuned = {
        name: peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
        for name, model in models.items()
    }
    best = fastest_of({name: functools.partial(step, model, ids) for name, model in tuned.items()}, rounds=3)
    rows = [(name, f"{seconds * 1e3:.0f}", f"{seconds / best['fp32']:.2f}") for name, seconds in best.items()]
    print(table(("weights", "ms", "of fp32's time"), rows))


if __name__ == "__main__":
    main()
