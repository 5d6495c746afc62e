"""Take a tiny random language model through an installed qruntime: quantize, optimize, generate, save and load.

It needs no network. The wheels' tests run it, and so do the checks of Windows and of the oldest versions.
"""

import tempfile
import warnings

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import qruntime as qr


def main() -> None:
    warnings.simplefilter("error", qr.FallbackWarning)
    (cpu,) = (backend for backend in qr.list_backends() if backend.name == "cpu")
    assert cpu.available and "one thread" not in cpu.note, cpu

    torch.manual_seed(0)
    sizes = dict(vocab_size=512, hidden_size=256, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, eos_token_id=None, **sizes)).eval().requires_grad_(False)
    ids = torch.randint(512, (2, 40))
    original = model(ids).logits
    qr.quantize_model(model, "w8a8")
    quantized = model(ids).logits

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):  # The second replaces the first.
            qr.save(model, folder)
        model = qr.load(folder).requires_grad_(False)
    assert torch.equal(model(ids).logits, quantized), "the loaded model differs"

    report = qr.optimize(model)
    assert report.path == "native", report.reason
    for name, logits in (("quantized", quantized), ("optimized", model(ids).logits)):
        error = ((logits - original).norm() / original.norm()).item()
        assert 0 < error < 0.05, f"the {name} model is off by {error:.1%}"
    assert model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False).shape == (2, 48)
    print(f"a tiny model ran on {cpu.note}, with torch {torch.__version__} and {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
