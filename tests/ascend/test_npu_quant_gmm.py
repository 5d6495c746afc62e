import pytest
import torch

import qruntime as qr

npu_quant_gmm = torch.ops.qruntime.npu_quant_gmm


def operands(device="cpu"):
    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((6, 32), (3, 32, 8)))
    return [tensor.to(device) for tensor in (x, weight, torch.rand(3, 8) / 500, torch.tensor([1, 1, 5]))]


def test_the_schema_is_mindspeeds():
    assert str(npu_quant_gmm.default._schema) == (
        "qruntime::npu_quant_gmm(Tensor x, Tensor weight, Tensor scale, *, Tensor? offset=None, "
        "Tensor? per_token_scale=None, Tensor? bias=None, Tensor? group_list=None, int? group_list_type=0, "
        "ScalarType? output_dtype=None, int? act_type=0) -> Tensor"
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_default_output_is_float16(device):
    *tensors, group_list = operands(device)
    y = npu_quant_gmm(*tensors, group_list=group_list, group_list_type=None, act_type=None)
    assert (y.shape, y.dtype) == ((6, 8), torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_it_is_quant_gmm_and_takes_encoded_scales(dtype):
    x, weight, scale, counts = operands()
    options = {"per_token_scale": torch.rand(6), "bias": torch.randint(-999, 999, (3, 8), dtype=torch.int32)}
    options |= {"group_list": counts.clamp(max=3), "group_list_type": 1, "output_dtype": dtype, "act_type": 5}
    expected = qr.quant_gmm(x, weight, scale, **options)
    assert torch.equal(npu_quant_gmm(x, weight, scale, **options), expected)
    assert torch.equal(npu_quant_gmm(x, weight, scale.view(torch.int32).long() | 1 << 46, **options), expected)
    torch.library.opcheck(npu_quant_gmm, (x, weight, scale), options, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_eager_and_meta_refuse_the_same_arguments(device):
    x, weight, scale, group_list = operands(device)
    for options, message in [
        ({"offset": scale}, "reserved"),
        ({"act_type": 3}, "act_type"),
        ({"output_dtype": torch.float32}, "output_dtype"),
        ({"group_list": None}, "one expert"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            npu_quant_gmm(x, weight, scale, **{"group_list": group_list, **options})
