"""A tiny model of each family that llama.cpp runs as transformers does, and two kinds of tokenizer."""

import copy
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
MSCALES = dict(mscale=1.0, mscale_all_dim=1.0)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
FACTORS = dict(short_factor=[1.0, 1.2, 1.5, 2.0], long_factor=[2.0, 3.0, 5.0, 8.0], partial_rotary_factor=0.5)


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, **parameters}}


def ropes(full, **sliding):
    sliding = {"rope_type": "default", "rope_theta": 50.0, **sliding}
    return {"rope_parameters": {FULL: rope(**full)["rope_parameters"], SLIDING: sliding}}


def layers(*types):
    return dict(num_hidden_layers=len(types), layer_types=list(types))


FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
ROUTED = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
SHARED = ROUTED | dict(shared_expert_intermediate_size=64)
GROUPED = dict(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, routed_scaling_factor=1.5)
GROUPED |= dict(n_group=4, topk_group=2)
DELTA = layers(LINEAR, FULL) | dict(linear_num_key_heads=2, linear_num_value_heads=6, head_dim=32)
DELTA |= dict(linear_key_head_dim=32, linear_value_head_dim=32)
MROPE = rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
LATENT = dict(kv_lora_rank=32, q_lora_rank=64, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=64)
LATENT |= GROUPED | dict(num_key_value_heads=4)
PROPORTIONAL = ropes(dict(rope_type="proportional", partial_rotary_factor=0.25))
GEMMA4 = PROPORTIONAL | dict(head_dim=16, global_head_dim=32, sliding_window=12, final_logit_softcapping=3.0)
MAMBA = dict(mamba_n_heads=8, mamba_d_state=16, mamba_chunk_size=16, shared_intermediate_size=96) | MULTIPLIERS
NEMOTRON = dict(head_dim=32, ssm_state_size=16, mamba_num_heads=12, mamba_head_dim=16, n_groups=2, chunk_size=16)
QWEN4 = DELTA | SHARED | MROPE | layers(LINEAR, LINEAR, FULL) | dict(hc_count=2, hc_lowrank=32)
QWEN4 |= dict(ple_layer_ids=[2], heads_per_ngram=1, ngram_vocab_size_base=50, split_ngram_parts=2)
# With few heads, many blocks would tie at a score of zero.
QWEN4 |= dict(indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=16, indexer_compress_ratio=4)
QWEN4 |= dict(output_gate_type="sigmoid")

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
    "qwen3_5": ("qwen3_5_text", DELTA | MROPE | dict(tie_word_embeddings=True)),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | MROPE | SHARED),
    "qwen3_next": ("qwen3_next", DELTA | SHARED | rope(partial_rotary_factor=0.25)),
    "qwen4": ("qwen4_moe_text", QWEN4),
    "qwen4-exp": ("qwen4_exp_text", QWEN4 | dict(ple_layer_ids=[])),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, FULL, SLIDING, FULL)
        | dict(num_kv_shared_layers=2, use_double_wide_mlp=True)
        | dict(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=32),
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | layers(SLIDING, FULL)
        | dict(hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4 | layers(SLIDING, FULL) | dict(final_logit_softcapping=None)),
    "lfm2": ("lfm2", layers("conv", FULL) | dict(block_multiple_of=32)),
    "lfm2_moe": ("lfm2_moe", layers("conv", FULL, "conv") | ROUTED | dict(num_dense_layers=1)),
    "lfm3": ("lfm3", layers("conv", SLIDING, FULL) | PROPORTIONAL | dict(head_dim=32, sliding_window=12)),
    "qwen3_vl": ("qwen3_vl", dict(head_dim=16) | rope(mrope_section=[3, 3, 2], mrope_interleaved=True)),
    "qwen3_vl_moe": ("qwen3_vl_moe", ROUTED | rope(mrope_section=[3, 3, 2], mrope_interleaved=True)),
    "qwen2_5_vl": ("qwen2_5_vl", rope(mrope_section=[2, 3, 3])),
    "ministral3": (
        "ministral3",
        dict(head_dim=32)
        | rope(**YARN | dict(original_max_position_embeddings=16, factor=16.0), llama_4_scaling_beta=0.3, **MSCALES),
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | dict(layers_block_type=[LINEAR, "mlp", FULL], num_hidden_layers=3)),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | GROUPED
        | dict(layers_block_type=[LINEAR, "moe", FULL], num_hidden_layers=3)
        | dict(moe_shared_expert_intermediate_size=64, moe_latent_size=32),
    ),
    "granite4": ("granitemoehybrid", MAMBA | layers(LINEAR, FULL) | dict(num_local_experts=0, num_experts_per_tok=0)),
    "granite4_moe": ("granitemoehybrid", MAMBA | layers(LINEAR, FULL) | EXPERTS | dict(shared_intermediate_size=64)),
    "granite4-attention": (
        "granitemoehybrid",
        MAMBA | layers(FULL, FULL) | dict(num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope"),
    ),
    "granite4_moe-attention": ("granitemoehybrid", MAMBA | layers(FULL, FULL) | EXPERTS),
    "granite4_moe-rope": (
        "granitemoehybrid",
        MAMBA | layers(FULL, FULL) | EXPERTS | {"position_embedding_type": "rope"},
    ),
    "deepseek_v3": ("deepseek_v3", LATENT | dict(first_k_dense_replace=1) | rope(**YARN, **MSCALES)),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | dict(n_group=1, topk_group=1)),
    "glm4_moe": ("glm4_moe", GROUPED | dict(head_dim=32, attention_bias=True, use_qk_norm=True, n_shared_experts=2)),
    "minimax_m2": ("minimax_m2", EXPERTS | dict(head_dim=32, rotary_dim=16)),
    "qwen2_moe": ("qwen2_moe", SHARED),
    "smollm3": ("smollm3", dict(num_hidden_layers=4)),
    "olmo3": ("olmo3", layers(SLIDING, FULL) | dict(sliding_window=12) | ropes(YARN, rope_theta=500.0)),
    "muse_glimmer": ("muse_glimmer", dict(num_hidden_layers=2, head_dim=32, sliding_window=12)),
    "laguna": (
        "laguna",
        SHARED
        | layers(FULL, SLIDING)
        | ropes(YARN | dict(partial_rotary_factor=0.5), partial_rotary_factor=1.0)
        | dict(head_dim=32, sliding_window=12, num_attention_heads_per_layer=[4, 6], moe_routed_scaling_factor=2.5),
    ),
}
# For the models that see images, and have no class for their language alone.
VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, depth=1, num_heads=1)
SEEING = {
    "qwen3_vl": dict(vision_config=VISION | dict(out_hidden_size=64, deepstack_visual_indexes=[0])),
    "qwen3_vl_moe": dict(vision_config=VISION | dict(out_hidden_size=64, deepstack_visual_indexes=[0])),
    "qwen2_5_vl": dict(vision_config=VISION | dict(out_hidden_size=64)),
    "muse_glimmer": dict(vision_config=VISION, out_hidden_size=64, projector_hidden_size=16),
}
WIDE = dict(hidden_size=256, intermediate_size=256, num_attention_heads=16, initializer_range=0.05)
IDS = torch.randint(3, VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))

TEXT = "It's 1234 years,  and the quick brown fox\n\n\tjumps over   3 lazy dogs! The fox's café: naïve 🦙 foxes."
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}<|assistant|>"
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>"]


# Rows of whole K blocks.
WIDER = dict(moe_intermediate_size=256, shared_expert_intermediate_size=256, shared_intermediate_size=256)
WIDER |= dict(moe_shared_expert_intermediate_size=256, linear_num_value_heads=8, mamba_num_heads=16)
WIDER |= dict(num_attention_heads_per_layer=[16, 8])
PLAIN_NAMES = [name for name in OPTIONS if "-" not in name]


def wide(name):
    """Each token takes every expert, or llama.cpp's coarser rounding of inputs would tip some to another."""
    options = OPTIONS[name][1]
    count = options.get("num_experts") or options.get("num_local_experts") or options.get("n_routed_experts", 0)
    changes = WIDER | dict(num_experts_per_tok=count, top_k_experts=count, n_group=1, topk_group=1)
    kv_heads = {"num_key_value_heads": 16} if options.get("num_key_value_heads") == 4 else {}
    return WIDE | {key: value for key, value in changes.items() if key in options} | kv_heads


def tiny(name="llama", scheme=None, **changes):
    model_type, options = OPTIONS[name]
    options, kind = copy.deepcopy(SIZES | options | changes), tf.AutoModelForCausalLM
    if model_type in SEEING:
        options, kind = dict(text_config=options, **SEEING[model_type]), tf.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = randomized(kind.from_config(tf.AutoConfig.for_model(model_type, **options)))
    for name, buffer in model.named_buffers():
        if name.endswith(("_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
    if scheme:
        qr.quantize_model(model, scheme, method="round")
    return model


ENCODERS = {
    "modernbert": ("modernbert", dict(num_hidden_layers=3, local_attention=12, cls_token_id=1, sep_token_id=2)),
    "nomic_bert": ("nomic_bert", dict(pad_token_id=0)),
    "qwen3_embedding": ("qwen3", dict(head_dim=32)),
    "embedding_gemma": (
        "gemma3_text",
        OPTIONS["gemma3"][1] | dict(use_bidirectional_attention=True, query_pre_attn_scalar=32),
    ),
}


def tiny_encoder(name, kind=tf.AutoModel, **changes):
    model_type, options = ENCODERS[name]
    options = copy.deepcopy(SIZES | options | changes)
    if "bert" in name:
        del options["num_key_value_heads"], options["rms_norm_eps"]
    torch.manual_seed(0)
    return randomized(kind.from_config(tf.AutoConfig.for_model(model_type, **options)))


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
        warnings.filterwarnings("ignore", ".*(no tokenizer was found|will need --pooling)")
        qr.save(model, file, format="gguf", **options)
    return file


@torch.no_grad()
def logits(model):
    return model(IDS).logits[0].float()


@torch.no_grad()
def hidden_states(model):
    return model(IDS).last_hidden_state[0].float()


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
