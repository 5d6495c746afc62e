"""Who is timed. Each takes (w, x, copies[, ids]) and returns a call that runs once over every copy of w."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

Pass = Callable[[], torch.Tensor]


def over(weights: list, matmul: Callable[..., torch.Tensor]) -> Pass:
    def run() -> torch.Tensor:
        for weight in weights:
            y = matmul(weight)
        return y

    return run


def symmetric(values: torch.Tensor, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    scale = values.abs().amax(-1, keepdim=True) / limit
    return (values / scale).round().to(torch.int8), scale


def sort_by_expert(x: torch.Tensor, ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, ...]:
    order = ids.flatten().argsort(stable=True)
    return x[order // ids.shape[1]], ids.flatten().bincount(minlength=experts).cumsum(0), order.argsort()


def qruntime(weights: str, inputs: str | None = None, dtype: torch.dtype = torch.float32) -> Callable[..., Pass]:
    def build(w, x, copies, ids=None):
        import qruntime as qr

        first, x = qr.quantize(w.to(dtype), weights), x.to(dtype)
        held = [first.clone() for _ in range(copies)]
        if ids is None:
            return over(held, lambda q: qr.linear(x, q, input_format=inputs))
        rows, ends, back = sort_by_expert(x, ids, len(w))
        run = over(held, lambda q: qr.grouped_gemm(rows, q, group_list=ends, input_format=inputs))
        return lambda: run()[back].view(*ids.shape, -1)

    return build


def qruntime_plain(w, x, copies):
    """qruntime.linear(x, w, scale) on a plain int8 tensor."""
    import qruntime as qr

    codes, scale = symmetric(w, 127)
    return over([codes.clone() for _ in range(copies)], lambda q: qr.linear(x, q, scale))


def torch_float(dtype: torch.dtype) -> Callable[..., Pass]:
    def build(w, x, copies, ids=None):
        held, x = [w.to(dtype, copy=True) for _ in range(copies)], x.to(dtype)
        if ids is None:
            return over(held, lambda weight: F.linear(x, weight))
        rows, ends, back = sort_by_expert(x, ids, len(w))
        run = over(held, lambda weight: torch._grouped_mm(rows, weight.mT, offs=ends.int()))
        return lambda: run()[back].view(*ids.shape, -1)

    return build


def torch_int8pack(w, x, copies):
    """What torchao and optimum-quanto reach for int8 weights."""
    codes, scale = symmetric(w, 127)
    x, scale = x.bfloat16(), scale.flatten().bfloat16()
    return over([codes.clone() for _ in range(copies)], lambda q: torch._weight_int8pack_mm(x, q, scale))


def torch_int4pack(w, x, copies, group=128):
    """What torchao and optimum-quanto reach for int4 weights."""
    codes, scale = symmetric(w.view(len(w), -1, group), 7)
    packed = torch._convert_weight_to_int4pack_for_cpu((codes.int() + 8).view_as(w), 1)
    scales = torch.cat([scale, torch.zeros_like(scale)], -1).transpose(0, 1).contiguous().bfloat16()
    x = x.bfloat16()
    held = [(packed.clone(), scales.clone()) for _ in range(copies)]
    return over(held, lambda q: torch._weight_int4pack_mm_for_cpu(x, q[0], group, q[1]))


def torch_engine(engine: str) -> Callable[..., Pass]:
    """oneDNN or FBGEMM on prepacked int8 weights; inputs get 7 bits and one scale, so that no sum saturates."""

    def build(w, x, copies):
        codes, scale = symmetric(w, 127)
        zeros = torch.zeros(len(w), dtype=torch.long)
        q = torch._make_per_channel_quantized_tensor(codes, scale.flatten().double(), zeros, 0)
        torch.backends.quantized.engine = engine
        held = [torch.ops.quantized.linear_prepack(q, None) for _ in range(copies)]
        return over(held, lambda packed: torch.ops.quantized.linear_dynamic(x, packed, True))

    return build


def onnxruntime_nbits(bits: int, int8_activations: bool, group: int = 128) -> Callable[..., Pass]:
    def build(w, x, copies):
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        n, k = w.shape
        codes, scale = symmetric(w.view(n, -1, group), 2 ** (bits - 1) - 1)
        codes = (codes.int() + 2 ** (bits - 1)).to(torch.uint8).numpy()
        if bits == 4:
            codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
        nodes, tensors = [], []
        for i in range(copies):
            # Rolled, so that the optimizer cannot merge the copies; the last one is w itself.
            shift = copies - 1 - i
            tensors.append(numpy_helper.from_array(np.roll(codes, shift, 0), f"w{i}"))
            tensors.append(numpy_helper.from_array(np.roll(scale.numpy(), shift, 0).ravel(), f"s{i}"))
            options = {
                "K": k,
                "N": n,
                "bits": bits,
                "block_size": group,
                "accuracy_level": 4 if int8_activations else 1,
            }
            nodes.append(
                helper.make_node("MatMulNBits", ["x", f"w{i}", f"s{i}"], [f"y{i}"], domain="com.microsoft", **options)
            )
        outputs = [helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, None) for i in range(copies)]
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, list(x.shape))]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(
            helper.make_graph(nodes, "g", inputs, outputs, tensors), opset_imports=opsets, ir_version=10
        )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        runner = onnxruntime.InferenceSession(model.SerializeToString(), settings)
        return lambda: torch.from_numpy(runner.run(None, {"x": x.numpy()})[-1])

    return build
