"""Tiny models, and inputs with the uneven, correlated channels that real ones have."""

import copy

import torch
import transformers

import qruntime as qr

_SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
_DECODER = _SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 1}
_CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "gpt2": _SIZES | {"max_position_embeddings": 40, "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 1},
    "granitemoe": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
}
FAMILIES = tuple(_CONFIGS)


def language_model(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and name.endswith("weight"):  # The norms make some channels far louder than others.
            parameter.data = (torch.randn_like(parameter) - 1).exp()
    return model.to(dtype).eval()


def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {"d_model": 64, "num_mel_bins": 16, "max_source_positions": 32, "max_target_positions": 32}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=128, begin_suppress_tokens=None, **sizes, **ids)
    return transformers.WhisperForConditionalGeneration(config).eval()


def tokens(count=4, length=32):
    return list(torch.randint(128, (count, 4, length)))


def correlated(rows, columns):
    """Rows from one fixed distribution, whatever the global seed is."""
    mixing = torch.randn(columns, columns, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, columns) @ (mixing * torch.logspace(0, -2, columns)[:, None]) / 3


def quantized(model, *arguments, **options):
    model = copy.deepcopy(model)
    return model, qr.quantize_model(model, *arguments, **options)


@torch.no_grad()
def output_error(model, other, *inputs):
    exact, found = (getattr(y, "logits", y).float() for y in (model(*inputs), other(*inputs)))
    return ((found - exact).norm() / exact.norm()).item()


def same_weights(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return all(type(a) is type(b) and torch.equal(a + 0, b + 0) for a, b in pairs)


def methods(report):
    return {weight.method for weight in report.converted if weight.format.bits < 8}
