"""A tiny model of each family that llama.cpp runs as transformers does, and two kinds of tokenizer."""

import functools
import warnings

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import qruntime as qr
from tests.optimize.families import MULTIPLIERS, randomized

VOCABULARY = 416
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    initializer_range=0.1,
    rms_norm_eps=1e-5,
    pad_token_id=None,
    bos_token_id=1,
    eos_token_id=2,
)
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
FACTORS = dict(short_factor=[1.0, 1.2, 1.5, 2.0], long_factor=[2.0, 3.0, 5.0, 8.0], partial_rotary_factor=0.5)


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **parameters}}


OPTIONS = {
    "llama": ("llama", dict(tie_word_embeddings=True, attention_bias=True, mlp_bias=True, head_dim=32)),
    "llama-linear": ("llama", rope(rope_type="linear", factor=3.0)),
    "llama-yarn": ("llama", rope(**YARN, attention_factor=1.3)),
    "llama-3": (
        "llama",
        rope(**LLAMA3, original_max_position_embeddings=8192, rope_theta=5e5) | {"max_position_embeddings": 16384},
    ),
    "llama-3-short": ("llama", rope(**LLAMA3, original_max_position_embeddings=32)),
    "mistral": ("mistral", dict(sliding_window=None)),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", rope(**YARN)),
    "qwen3": ("qwen3", dict(head_dim=32, tie_word_embeddings=True)),
    "qwen3_moe": ("qwen3_moe", EXPERTS | dict(moe_intermediate_size=32, norm_topk_prob=True)),
    "phi3": (
        "phi3",
        rope(rope_type="longrope", **FACTORS)
        | dict(original_max_position_embeddings=256, max_position_embeddings=1024),
    ),
    "granite": ("granite", MULTIPLIERS),
    "granitemoe": ("granitemoe", MULTIPLIERS | EXPERTS | dict(tie_word_embeddings=True)),
    "olmoe": ("olmoe", dict(num_experts=4, num_experts_per_tok=2, num_key_value_heads=4, tie_word_embeddings=True)),
    "gpt_oss": ("gpt_oss", EXPERTS | dict(head_dim=16, sliding_window=12) | rope(**YARN)),
    "gpt2": ("gpt2", {}),
    "gemma3": (
        "gemma3_text",
        dict(
            head_dim=32,
            sliding_window=12,
            layer_types=["sliding_attention", "full_attention"],
            query_pre_attn_scalar=20,
            final_logit_softcapping=3.0,
            rope_parameters={
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        ),
    ),
}
WIDE = dict(hidden_size=256, intermediate_size=256, num_attention_heads=16, initializer_range=0.05)
IDS = torch.randint(3, VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))

TEXT = "It's 1234 years,  and the quick brown fox\n\n\tjumps over   3 lazy dogs! The fox's café: naïve 🦙 foxes."
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}<|assistant|>"
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>"]


def tiny(name="llama", scheme=None, **changes):
    model_type, options = OPTIONS[name]
    config = tf.AutoConfig.for_model(model_type, **SIZES | options | changes)
    torch.manual_seed(0)
    model = randomized(tf.AutoModelForCausalLM.from_config(config))
    if scheme:
        qr.quantize_model(model, scheme, method="round")
    return model


@functools.cache
def tokenizer(kind="bytes"):
    """Trained on one sentence: byte-level, or in the manner of sentencepiece."""
    backend = Tokenizer(models.BPE(byte_fallback=kind != "bytes"))
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        options = dict(special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
        backend.decoder = decoders.Sequence(list(steps))
        options = dict(special_tokens=[*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))])
    backend.train_from_iterator(TEXT[:-9].split(), trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    if kind != "bytes":
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_tokens(["<think>"]) if kind == "bytes" else None
    names = dict(unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


def exported(model, file, kind=None, **options):
    """With a tokenizer of that kind, or with none."""
    if kind:
        model.name_or_path = str(file.parent / f"tokenizer-{kind}")
        tokenizer(kind).save_pretrained(model.name_or_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no tokenizer was found")
        qr.save(model, file, format="gguf", **options)
    return file


@torch.no_grad()
def logits(model):
    return model(IDS).logits[0].float()


def divergence(found, expected):
    """The mean KL for a token."""
    found, expected = found.log_softmax(-1), expected.log_softmax(-1)
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def floats(model):
    return {name: t.dequantize() if isinstance(t, qr.QTensor) else t.detach() for name, t in model.state_dict().items()}


def assert_same_weights(found, expected):
    found, expected = floats(found), floats(expected)
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name].float(), expected[name].float())] == []
