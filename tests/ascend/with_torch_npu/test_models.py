import itertools

import pytest
import torch

import qruntime as qr
from tests.ascend.lowering import lower, node_types
from tests.model.zoo import language_model

PRESETS = ["w8a8", "w8a16", "w4a16", "w4a8"]
DENSE_MATMULS = ("npu_quant_matmul", "npu_weight_quant_batchmatmul")
GROUPED_MATMULS = ("npu_grouped_matmul", "npu_grouped_matmul_swiglu_quant_v2")


def quantized(name, preset):
    model = language_model(name).to(torch.bfloat16)
    qr.quantize_model(model, preset, method="round")
    return model


def count_weights(model, rank):
    """A tied head counts once, as it has one matmul."""
    return sum(isinstance(weight, qr.QTensor) and weight.dim() == rank for weight in model.parameters())


@pytest.mark.parametrize(("preset", "machine"), [*((preset, "A2") for preset in PRESETS), ("w8a8", "A2 with NZ")])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_every_quantized_matmul_of_a_model_runs_on_a_vendor_op(calls, name, preset):
    model, ids = quantized(name, preset), torch.randint(3, 96, (2, 9))
    calls.clear()
    logits = model(ids).logits.float()
    assert sum(calls[op] for op in DENSE_MATMULS) == count_weights(model, 2) > 0
    assert (
        sum(calls[op] for op in GROUPED_MATMULS)
        == count_weights(model, 3)
        == (4 if name in ("qwen3_moe", "gpt_oss") else 0)
    )
    with qr.use_backend("reference"):
        expected = model(ids).logits.float()
    # The median, since one rounding can send a token to another expert. A wrong matmul gives an error near 1.
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param(*pair, marks=() if pair in [("llama", "w4a16"), ("qwen3_moe", "w8a8")] else pytest.mark.full)
        for pair in itertools.product(["llama", "qwen3_moe"], PRESETS)
    ],
)
def test_a_quantized_model_compiles_whole(on_meta, name, preset):
    with qr.use_backend("reference"):
        model = quantized(name, preset)
    model.to("meta").set_attn_implementation("eager")
    ids, mask = torch.empty(2, 9, dtype=torch.int64, device="meta"), torch.empty(2, 1, 9, 9, device="meta").bfloat16()
    types = node_types(lower(lambda ids, mask: model(ids, attention_mask=mask, use_cache=False).logits, ids, mask))
    assert sum(name in ("QuantBatchMatmulV3", "WeightQuantBatchMatmulV2") for name in types) == count_weights(model, 2)
    assert types.count("GroupedMatmul") == count_weights(model, 3)
