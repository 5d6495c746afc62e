"""Tiny random models, and their float twins."""

import copy

import torch
import transformers as tf

import qruntime as qr

SIZES = dict(
    vocab_size=96,
    hidden_size=64,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    max_position_embeddings=64,
    initializer_range=0.1,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
DENSE = {
    "llama": lambda: tf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=4, n_positions=64, bos_token_id=1, eos_token_id=2
    ),
}
MOE = {
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=4),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=40),
    "deepseek_v3": lambda: tf.DeepseekV3Config(
        **SIZES,
        moe_intermediate_size=40,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=32,
        kv_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=16,
    ),
    "granitemoe": lambda: tf.GraniteMoeConfig(**SIZES, num_local_experts=4, tie_word_embeddings=True),
    "gpt_oss": lambda: tf.GptOssConfig(**SIZES, num_local_experts=4, num_experts_per_tok=2, head_dim=16),
}


def language_model(name, **sizes):
    config = (DENSE | MOE)[name]()
    config.update(sizes)
    if "num_hidden_layers" in sizes and getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # They start at zero, which would hide a bias that went missing.
        for parameter_name, parameter in model.named_parameters():
            if parameter_name.endswith("bias"):
                parameter.normal_(std=0.1)
    return model


def diffusion_model(name):
    """The model, and its inputs."""
    import diffusers

    if name == "unet":
        blocks = dict(
            down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D")
        )
        model = diffusers.UNet2DModel(8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=8, **blocks)
        return model.eval(), dict(sample=torch.randn(2, 3, 8, 8), timestep=torch.tensor([3, 500]))
    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=16, num_layers=1, sample_size=8)
    inputs = dict(
        hidden_states=torch.randn(2, 4, 8, 8), timestep=torch.tensor([3, 500]), class_labels=torch.tensor([1, 7])
    )
    return model.eval(), inputs


def model_and_inputs(name):
    if name in ("unet", "dit"):
        return diffusion_model(name)
    return language_model(name), dict(input_ids=torch.randint(3, 96, (2, 9)), use_cache=False, return_dict=False)


def quantized_with_twin(model, scheme="w4a16", **options):
    """Quantize in place, and return a float copy that carries the dequantized weights."""
    twin = copy.deepcopy(model)
    qr.quantize_model(model, scheme, **options)
    twin.load_state_dict({k: v.dequantize() if isinstance(v, qr.QTensor) else v for k, v in model.state_dict().items()})
    return twin
