"""The float models behind the releases' files."""

import transformers as tf
from torch import nn
from transformers.pytorch_utils import Conv1D

import qruntime as qr


def layers():
    """Only other libraries' classes and ours, so that a pickle of it names nothing in the tests."""
    return nn.ModuleDict(
        {
            "plain": nn.Linear(32, 8),
            "calibrated": nn.Linear(32, 8),
            "permuted": nn.Linear(32, 8),
            "low_rank": nn.Linear(32, 8, bias=False),
            "everything": nn.Linear(32, 8),
            "gpt2": Conv1D(8, 32),
            "embedding": nn.Embedding(6, 32),
            "conv": nn.Conv2d(4, 6, 3),
            "low_rank_conv": nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
            "low_rank_grouped_conv": nn.Conv1d(4, 6, 3, groups=2),
            "low_rank_transposed_conv": nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1),
            "experts": qr.nn.Experts(2, 32, 8, bias=True),
        }
    ).eval()


def version_2_layers():
    linears = {name: nn.Linear(32, 8) for name in ("rotated", "table", "static", "factored", "scaled")}
    others = {"sub_scales": nn.Linear(256, 8), "by_taps": nn.Conv2d(16, 16, 3), "experts": qr.nn.Experts(2, 32, 32)}
    return nn.ModuleDict(linears | others).eval()


def convolutional_network():
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()


STACKED = {
    "llama4_text": dict(num_attention_heads=2, head_dim=8, num_local_experts=3, intermediate_size_mlp=16),
    "jetmoe": dict(kv_channels=8, num_local_experts=3),
    "dbrx": {},
}


def language_model(name):
    sizes = dict(vocab_size=16, hidden_size=32, intermediate_size=16, num_hidden_layers=1, initializer_range=0.2)
    sizes |= dict(num_key_value_heads=1) | STACKED.get(name, dict(num_attention_heads=2))
    if name == "dbrx":
        sizes = dict(d_model=32, n_heads=2, n_layers=1, vocab_size=16, initializer_range=0.2)
        sizes["attn_config"] = dict(kv_n_heads=1, rope_theta=1e4, clip_qkv=8.0)
        sizes["ffn_config"] = dict(ffn_hidden_size=16, moe_num_experts=3, moe_top_k=2)
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(name, **sizes)).eval()
