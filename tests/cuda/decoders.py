"""Decoders of real widths, lowered by their families' own builders, for the checks that only compile or launch.

Their memory is never written, so their size is free, and their results are garbage.
"""

import contextlib
from dataclasses import dataclass, field, replace

import torch
import triton

import qruntime as qr
from qruntime._families import family_of
from qruntime._program import LinearOp, MoeOp, Span
from qruntime.backend import Format
from qruntime_cuda.kernels import make_backend
from qruntime_cuda.program import matmuls, operands
from tests.cuda.compiler import blank_weight
from tests.cuda.machine import made_up_gpu

IS_OLDEST_TRITON = triton.__version__.startswith("3.6.")
_GROUPED = ("tile_groups", "add_slices")  # gpt-oss's gate has no kernel, so its experts are two grouped matmuls.
ATTENTION = ("rope_and_cache", "paged_attention", "merge_splits")


@dataclass(frozen=True)
class Layer:
    family: str
    format: str
    input_format: str | None
    kernels: tuple[str, ...]
    config: dict = field(default_factory=dict)
    cache_dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        return f"{self.family},{self.format},{self.input_format},{self.cache_dtype}"


def sizes(hidden, inner, heads, kv_heads, head_dim, **others):
    attention = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim)
    return dict(hidden_size=hidden, intermediate_size=inner, **attention, **others)


_EXPERTS = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True)
QWEN3 = Layer("qwen3", "uint4-g64", "int8-g64", ATTENTION, sizes(4096, 12288, 32, 8, 128))
QWEN3_MOE = replace(
    QWEN3, family="qwen3_moe", kernels=(*ATTENTION, "top_experts"), config=sizes(2048, 6144, 32, 4, 128, **_EXPERTS)
)
QWEN3_5 = Layer("qwen3_5_text", "uint4-g64", None, ("causal_conv", "recurrence"), sizes(4096, 12288, 16, 4, 256))
LAYERS = [
    *(QWEN3, QWEN3_MOE, QWEN3_5),
    replace(QWEN3, format="int8", input_format="int8", cache_dtype=torch.int8),
    replace(QWEN3, format="fp8-b128x128", input_format="fp8-g128"),
    Layer("gemma3_text", "int4-g128", None, ATTENTION, sizes(2560, 10240, 8, 4, 256)),
    Layer("llama", "fp8", "fp8", (*ATTENTION, "quantize"), sizes(8192, 28672, 64, 8, 128, attention_bias=True)),
    Layer(
        "gpt_oss",
        "mxfp4",
        None,
        (*ATTENTION, "top_experts", *_GROUPED),
        sizes(2880, 2880, 64, 8, 64, num_local_experts=32),
    ),
]


def _quantized(node, layer):
    def blank(p):
        inputs = layer.input_format and Format.parse(layer.input_format)
        return replace(p, weight=blank_weight(layer.format, *p.weight.shape), input_format=inputs)

    if isinstance(node.op, MoeOp):
        return replace(node, op=replace(node.op, up=blank(node.op.up), down=blank(node.op.down)))
    if isinstance(node.op, LinearOp) and "proj" in node.origin:
        return replace(node, op=replace(node.op, projection=blank(node.op.projection)))
    return node


@contextlib.contextmanager
def decoder(layer, arch, layers=1):
    """Yields a function that runs a decode step for so many sequences, each with so long a past."""
    import transformers

    from qruntime._optimize.language_model import LanguageModel

    config = transformers.AutoConfig.for_model(
        layer.family, vocab_size=16, num_hidden_layers=layers, pad_token_id=0, **layer.config
    )
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    module.to_empty(device="cpu")
    operands._launcher.cache_clear()
    matmuls._shared.cache_clear()
    with qr.use_backend(make_backend(lambda device: made_up_gpu(arch), "cpu")):
        model = LanguageModel(module, family_of(module))
        model.program = replace(model.program, nodes=tuple(_quantized(node, layer) for node in model.program.nodes))
        model.state_dtypes = model.dtypes_for(layer.cache_dtype)
        store = model.new_store()
        store.reserve(lambda window: 64, 8)

        def step(rows, past):
            inputs = {"input_ids": torch.ones(rows, 1).long(), "positions": torch.full((rows, model.axes), past)}
            model.run(store, [Span(store.blank(past, 0), 1) for _ in range(rows)], inputs)

        yield step
