"""Whisper and T5 beside CTranslate2's int8, which is what faster-whisper runs.

    python -m benchmarks.seq2seq [CASE ...]

Each contender encodes its input and writes the same number of tokens. It needs the bench extra.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable, Sized
from typing import Any

import ctranslate2  # Before torch: in the other order, our calls take up to twice as long as they do alone.
import torch
import transformers

import qruntime as qr
from benchmarks.kernels.timing import fastest_of

TOKENS = 64
# The model, the number of beams, and the target over CTranslate2.
CASES = {
    "whisper": ("openai/whisper-base", 1, 2.0),
    "whisper-beams": ("openai/whisper-base", 5, 2.0),
    "t5": ("google/flan-t5-base", 1, 2.5),
}


def converted(name: str, kind: Callable[..., Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, quantization="int8", force=True)
        return kind(folder, compute_type="int8", intra_threads=torch.get_num_threads())


def ours(model: Any) -> Any:
    qr.quantize_model(model, "w8a8")
    qr.optimize(model)
    return model


def whisper(name: str, beams: int) -> dict[str, Callable[[], Sized]]:
    model = ours(transformers.WhisperForConditionalGeneration.from_pretrained(name))
    peer = converted(name, ctranslate2.models.Whisper)
    features, start, end = torch.randn(1, 80, 3000) / 3, [50258, 50259, 50359, 50363], 50257
    options = dict(language="en", task="transcribe", num_beams=beams, max_new_tokens=TOKENS, min_new_tokens=TOKENS)
    view = ctranslate2.StorageView.from_array(features.numpy())
    peer_options = dict(beam_size=beams, max_length=2 * TOKENS, suppress_tokens=[-1, end])  # It writes half of that.
    return {
        "qruntime": lambda: model.generate(features, **options)[0],
        "ctranslate2": lambda: peer.generate(view, [start], **peer_options)[0].sequences_ids[0],
    }


def t5(name: str, beams: int) -> dict[str, Callable[[], Sized]]:
    model = ours(transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32))
    peer = converted(name, ctranslate2.Translator)
    ids = torch.randint(100, 20000, (1, 256))
    pieces = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens(ids[0].tolist())
    lengths = dict(min_decoding_length=TOKENS, max_decoding_length=TOKENS)
    return {
        "qruntime": lambda: model.generate(ids, num_beams=beams, max_new_tokens=TOKENS, min_new_tokens=TOKENS)[0, 1:],
        "ctranslate2": lambda: peer.translate_batch([pieces], beam_size=beams, **lengths)[0].hypotheses[0],
    }


@torch.inference_mode()
def measure(label: str) -> dict[str, float]:
    """Each contender's seconds."""
    torch.manual_seed(0)
    name, beams, _ = CASES[label]
    calls = (whisper if "whisper" in name else t5)(name, beams)
    lengths = {who: len(call()) for who, call in calls.items()}
    assert max(lengths.values()) - min(lengths.values()) <= 4, f"they wrote {lengths}"
    return fastest_of(calls, rounds=2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for label in sys.argv[1:] or CASES:
        seconds = measure(label)
        ratio = seconds["ctranslate2"] / seconds["qruntime"]
        print(f"{label:14} {seconds['qruntime'] * 1e3:6.0f} ms, {ratio:.2f}x CTranslate2 (target {CASES[label][2]}x)")
