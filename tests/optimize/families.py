"""A tiny model of each family on the native path, in which every parameter matters."""

import contextlib
import copy
import traceback

import pytest
import torch
import transformers as tf

import qruntime as qr
from qruntime._optimize import self_check

WINDOW = 12
SIZES = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=2048,
    initializer_range=0.12,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
MIXED_LAYERS = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
MULTIPLIERS = dict(embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.2, logits_scaling=2.0)
FACTORS = dict(short_factor=[1.0, 1.2, 1.5, 2.0], long_factor=[2.0, 3.0, 5.0, 8.0], partial_rotary_factor=0.5)
DELTA = dict(
    head_dim=32,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=40,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    rope_parameters=dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2]),
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=40)
GROUPED_EXPERTS = dict(
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=40,
    n_group=4,
    topk_group=2,
    routed_scaling_factor=1.5,
)
LATENT = dict(num_key_value_heads=4, kv_lora_rank=40, qk_rope_head_dim=8, qk_nope_head_dim=24, v_head_dim=20)
GEMMA4 = dict(head_dim=16, global_head_dim=32, final_logit_softcapping=3.0, sliding_window=WINDOW)
YARN = dict(rope_type="yarn", rope_theta=500.0, factor=128.0, original_max_position_embeddings=16)
THREE_AXES = dict(rope_parameters=dict(rope_type="default", rope_theta=500.0, mrope_section=[3, 3, 2]))
# With few heads, many blocks would tie at a score of zero, and transformers does not say which then wins.
QWEN4 = DELTA | dict(hc_count=3, hc_lowrank=24, indexer_n_heads=16, indexer_head_dim=24, indexer_budget=12)
NGRAMS = dict(eos_token_id=5, ngram_vocab_size_base=50, heads_per_ngram=2, split_ngram_parts=4)
MAMBA_LAYERS = ["linear_attention", "full_attention"]


def layers(*types):
    return dict(layer_types=list(types), num_hidden_layers=len(types))


def llama(rope_type="default", positions=2048, **rope):
    sizes = SIZES | {"max_position_embeddings": positions}
    return lambda: tf.LlamaConfig(**sizes, rope_parameters=dict(rope_type=rope_type, rope_theta=500.0, **rope))


CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True, attention_bias=True, mlp_bias=True, head_dim=24),
    "llama-linear": llama("linear", factor=3.0),
    "llama-dynamic": llama("dynamic", 16, factor=3.0),
    "llama-yarn": llama("yarn", 64, factor=4.0, original_max_position_embeddings=16),
    "llama3": llama(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
    ),
    "mistral": lambda: tf.MistralConfig(**SIZES, sliding_window=WINDOW),
    "qwen2": lambda: tf.Qwen2Config(**SIZES, **MIXED_LAYERS, use_sliding_window=True),
    "qwen3": lambda: tf.Qwen3Config(**SIZES, **MIXED_LAYERS, use_sliding_window=True, head_dim=32),
    "gemma3": lambda: tf.Gemma3TextConfig(
        **SIZES, **MIXED_LAYERS, head_dim=16, query_pre_attn_scalar=20, final_logit_softcapping=3.0
    ),
    "phi3": lambda: tf.Phi3Config(
        **SIZES,
        sliding_window=WINDOW,
        original_max_position_embeddings=32,
        rope_parameters=dict(rope_type="longrope", rope_theta=500.0, **FACTORS),
    ),
    "granite": lambda: tf.GraniteConfig(**SIZES, **MULTIPLIERS),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=96,
        n_embd=64,
        n_layer=2,
        n_head=4,
        initializer_range=0.12,
        scale_attn_by_inverse_layer_idx=True,
        bos_token_id=1,
        eos_token_id=None,
        pad_token_id=0,
    ),
    "granitemoe": lambda: tf.GraniteMoeConfig(**SIZES, **MULTIPLIERS, num_local_experts=4),
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=4, sliding_window=WINDOW),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(
        **SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=40, mlp_only_layers=[0]
    ),
    "olmoe": lambda: tf.OlmoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, clip_qkv=1.5),
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(**SIZES | DELTA),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeTextConfig(
        **SIZES | DELTA,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=40,
        shared_expert_intermediate_size=24,
    ),
    "gpt_oss": lambda: tf.GptOssConfig(
        **SIZES | {"max_position_embeddings": 131072},
        **MIXED_LAYERS,
        num_local_experts=4,
        num_experts_per_tok=2,
        head_dim=16,
    ),
    "gemma4": lambda: tf.Gemma4TextConfig(
        **SIZES | GEMMA4 | layers(*MIXED_LAYERS["layer_types"] * 2),
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=24,
    ),
    "gemma4_moe": lambda: tf.Gemma4TextConfig(
        **SIZES | GEMMA4 | MIXED_LAYERS,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=40,
    ),
    "gemma4_unified": lambda: tf.Gemma4UnifiedTextConfig(**SIZES | GEMMA4 | MIXED_LAYERS, attention_bias=True),
    "lfm2": lambda: tf.Lfm2Config(**SIZES, full_attn_idxs=[1], block_multiple_of=8),
    "lfm2_moe": lambda: tf.Lfm2MoeConfig(
        **SIZES | EXPERTS | layers("full_attention", "conv"), num_dense_layers=1, routed_scaling_factor=1.5
    ),
    "lfm3": lambda: tf.Lfm3Config(
        **SIZES | layers("conv", "sliding_attention", "full_attention"), sliding_window=WINDOW, head_dim=16
    ),
    "qwen3_next": lambda: tf.Qwen3NextConfig(
        **SIZES | DELTA | EXPERTS | {"rope_parameters": None}, shared_expert_intermediate_size=24, mlp_only_layers=[1]
    ),
    "qwen4": lambda: tf.Qwen4TextConfig(
        **SIZES | QWEN4 | layers("indexed_attention", "linear_attention"), indexer_compress_ratio=3
    ),
    "qwen4_moe": lambda: tf.Qwen4MoeTextConfig(
        **SIZES | QWEN4 | EXPERTS | NGRAMS, shared_expert_intermediate_size=24, ple_layer_ids=[1]
    ),
    "qwen4_exp": lambda: tf.Qwen4ExpTextConfig(
        **SIZES | QWEN4 | EXPERTS | NGRAMS | layers("linear_attention", "linear_attention", "indexed_attention"),
        shared_expert_intermediate_size=24,
        ple_layer_ids=[1, 2],
        ple_embed_dim=48,
        ngram_size=4,
        indexer_kv_heads=1,
        indexer_compress_ratio=2,
        output_gate_type="sigmoid",
    ),
    "granite4": lambda: tf.GraniteMoeHybridConfig(
        **SIZES | MULTIPLIERS | layers(*MAMBA_LAYERS),
        num_local_experts=0,
        shared_intermediate_size=48,
        mamba_n_heads=4,
        mamba_d_state=24,
        mamba_chunk_size=16,
    ),
    "granite4_moe": lambda: tf.GraniteMoeHybridConfig(
        **SIZES | MULTIPLIERS | layers(*MAMBA_LAYERS[::-1]),
        num_local_experts=4,
        shared_intermediate_size=48,
        position_embedding_type="rope",
        mamba_n_heads=8,
        mamba_n_groups=2,
        mamba_d_state=16,
        mamba_chunk_size=16,
    ),
    "nemotron_h": lambda: tf.NemotronHConfig(
        **{name: size for name, size in SIZES.items() if name != "num_hidden_layers"} | GROUPED_EXPERTS,
        layers_block_type=["linear_attention", "moe", "full_attention", "mlp"],
        head_dim=16,
        mlp_bias=True,
        moe_latent_size=32,
        moe_shared_expert_intermediate_size=48,
        mamba_num_heads=4,
        mamba_head_dim=24,
        n_groups=2,
        ssm_state_size=16,
        chunk_size=16,
    ),
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **SIZES | LATENT | GROUPED_EXPERTS,
        q_lora_rank=None,
        first_k_dense_replace=1,
        rope_interleave=False,
        attention_bias=True,
        rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4_moe_lite": lambda: tf.Glm4MoeLiteConfig(**SIZES | LATENT | GROUPED_EXPERTS, q_lora_rank=48),
    "mistral4": lambda: tf.Mistral4Config(
        **SIZES | LATENT | GROUPED_EXPERTS,
        q_lora_rank=48,
        rope_parameters=YARN | dict(llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4_moe": lambda: tf.Glm4MoeConfig(
        **SIZES | GROUPED_EXPERTS, use_qk_norm=True, attention_bias=True, norm_topk_prob=False
    ),
    "minimax_m2": lambda: tf.MiniMaxM2Config(
        **SIZES,
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
        rope_parameters=dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5),
    ),
    "qwen2_moe": lambda: tf.Qwen2MoeConfig(
        **SIZES | EXPERTS | MIXED_LAYERS, use_sliding_window=True, shared_expert_intermediate_size=24
    ),
    "ministral3": lambda: tf.Ministral3Config(
        **SIZES, head_dim=16, rope_parameters=YARN | dict(llama_4_scaling_beta=0.5)
    ),
    "smollm3": lambda: tf.SmolLM3Config(**SIZES | MIXED_LAYERS, use_sliding_window=True, no_rope_layer_interval=2),
    "olmo3": lambda: tf.Olmo3Config(**SIZES | MIXED_LAYERS),
    "laguna": lambda: tf.LagunaConfig(
        **SIZES | EXPERTS | MIXED_LAYERS,
        head_dim=16,
        num_attention_heads_per_layer=[6, 4],
        shared_expert_intermediate_size=24,
        moe_routed_scaling_factor=1.5,
        moe_router_logit_softcapping=2.0,
    ),
}


def families(*usual, leave=()):
    """Runs a test on these families, and with `--full` on all."""
    names = [name for name in CONFIGS if name not in leave]
    marked = [name if name in usual else pytest.param(name, marks=pytest.mark.full) for name in names]
    return pytest.mark.parametrize("name", marked)


def randomized(model):
    """Norms, biases and sinks start as constants, which would hide one that went missing."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("bias"):
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # As they start, most heads forget everything at each token.
                parameter -= 4
        for name, buffer in model.named_buffers():
            if name.endswith(("bias", "layer_scalar")):
                buffer += 0.2 * torch.randn_like(buffer)
    return model.eval()


def language_model(name="llama", scheme="w4a16", dtype=torch.float32, **options):
    build = tf.Mistral4ForCausalLM if name == "mistral4" else tf.AutoModelForCausalLM.from_config
    model = randomized(build(copy.deepcopy(CONFIGS[name]()))).to(dtype)
    if scheme:
        qr.quantize_model(model, scheme, method="round", **options)
    return model


def optimized_and_plain(model, **options):
    plain = copy.deepcopy(model)
    report = qr.optimize(model, **options)
    assert (report.path, report.reason) == ("native", ""), report
    return model, plain


@contextlib.contextmanager
def native_calls():
    """Yields a list that gains an item at each native call, but for those of the self-check."""
    from qruntime_cpu import _native  # `make gpu-check` uses these models, and builds no C++.

    calls, real = [], _native.run_plan

    def counted(*arguments):
        real(*arguments)
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if self_check.__name__ not in callers:
            calls.append(arguments)

    _native.run_plan = counted
    try:
        yield calls
    finally:
        _native.run_plan = real


def falls_back(does=True, match=None):
    return pytest.warns(qr.FallbackWarning, match=match) if does else contextlib.nullcontext()


def bytes_of(cache, layer):
    memories = cache.layers[layer].view.store.memories
    return sum(memory.tensor.nbytes for state, memory in memories.items() if state.layer == layer)


def errors(found, expected):
    """Relative, for each token."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


# A few of fp16's roundings of 2**-11, which the cache adds, after two blocks have amplified them.
CLOSE = 2**-7


def assert_close(found, expected):
    assert errors(found, expected).max() < CLOSE


def tokens(*shape):
    return torch.randint(3, 96, shape)


def padded_batch(length=40):
    ids = tokens(3, length)
    mask = (torch.arange(length) >= torch.tensor([[0], [7], [length - 15]])).long()
    return dict(input_ids=ids * mask, attention_mask=mask)
