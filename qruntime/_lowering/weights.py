"""A model's weights as a program holds them. They share its memory."""

from typing import Any

import torch
from torch import Tensor, nn

from qruntime._dispatch.interface import Backend
from qruntime._dispatch.layouts import check_parts
from qruntime._dispatch.selection import backend_for
from qruntime._model.extras import extras_name
from qruntime._model.layers import Linear
from qruntime._model.offload import stays_on_host
from qruntime._model.targets import is_gpt2_conv
from qruntime._ops.registration import PLAIN_TYPES
from qruntime._program import Projection
from qruntime._quant.format import Format
from qruntime._quant.packed import CANONICAL, Packed
from qruntime._quant.values import FLOAT_DTYPES
from qruntime._tensor.qtensor import QTensor


class Unsupported(Exception):
    """The model has to run its own forward. The message is the reason, for the user."""


class Weights:
    """Reads the tensors of one model, and refuses any that the backend's kernels could not read in place."""

    def __init__(self, model: nn.Module, backend: Backend, device: torch.device) -> None:
        self.model, self.backend, self.device = model, backend, device
        self.copied: list[Tensor] = []
        """The tensors that the program holds a copy of, so that a write to one makes it stale."""
        self.lora_scale = 1.0
        """What diffusers multiplies every adapter's scale by, for the time of one call."""

    def on_host(self) -> "Weights":
        """For the experts that stay on the CPU."""
        host = torch.device("cpu")
        return Weights(self.model, backend_for(host) or self.backend, host)

    def refuse(self, part: object, problem: str) -> Unsupported:
        names = (name for name, own in (*self.model.named_modules(), *self.model.named_parameters()) if own is part)
        return Unsupported(f"{next(names, '') or type(part).__name__} {problem}")

    def exactly(self, module: nn.Module, *classes: type) -> Any:
        if type(module) not in classes:
            raise self.refuse(module, f"is a {type(module).__module__}.{type(module).__name__}, which is not supported")
        return module

    def floats(self, tensor: Tensor | None, *shape: int) -> Any:
        """Without a shape, any is taken, and the result is flat."""
        if tensor is None:
            return None
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided:
            raise self.refuse(tensor, f"is a {type(tensor).__name__} of {tensor.dtype}, which is not supported")
        self._check_device(tensor)
        if (
            tensor.shape != (shape or tensor.shape)
            or not tensor.is_contiguous()
            or tensor.is_neg()
            or not tensor.numel()
        ):
            raise self.refuse(tensor, f"is not a contiguous tensor of the shape {shape or tuple(tensor.shape)}")
        return tensor.detach() if shape else tensor.detach().view(-1)

    def dequantized(self, tensor: Tensor, *shape: int) -> Any:
        """Like `floats`, but a QTensor is copied. It is for small weights that only float kernels take."""
        if not isinstance(tensor, QTensor):
            return self.floats(tensor, *shape)
        self.copied += tensor._contents.tensors
        return self.floats(tensor.detach().dequantize().contiguous(), *shape)

    def _check_device(self, tensor: Tensor) -> None:
        if tensor.device != self.device or tensor.is_meta:
            raise self.refuse(tensor, f"is on {tensor.device}, apart from the rest of the model")

    def matrix(self, weight: Tensor, is_transposed: bool = False) -> Packed | Tensor:
        """`[..., N, K]`, without its transform, from a weight that shows that or, if `is_transposed`, `[..., K, N]`."""
        if not isinstance(weight, QTensor):
            shown = weight.mT if is_transposed else weight
            dense = weight if weight.is_contiguous() else weight.mT
            self.floats(dense, *dense.shape)
            return shown.detach()
        self._check_device(weight)
        if weight._arrangement.kind != ("transposed" if is_transposed else "plain") or weight.dtype not in FLOAT_DTYPES:
            raise self.refuse(
                weight, f"is a {weight._arrangement.kind} QTensor of {weight.dtype}, which is not supported"
            )
        packed = weight._contents.packed
        check_parts(packed)
        if not weight._contents.has_data or 0 in packed.shape:
            raise self.refuse(weight, "holds no data")
        layout = self.backend.layout_for(packed.encoding.in_layout(CANONICAL), packed.shape, packed.device)
        if layout != packed.encoding.layout:  # A copy would miss later writes.
            raise self.refuse(weight, f"is not packed for the {self.backend.name} backend")
        return packed

    def projection(
        self, layer: Any, name: str = "weight", bias: Tensor | None = None, is_transposed: bool = False
    ) -> Projection:
        weight, extras = getattr(layer, name), getattr(layer, extras_name(name), None)
        matrix = self.matrix(weight, is_transposed)
        *stack, outputs, _ = matrix.shape
        options: dict[str, Any] = {}
        input_format = None
        if isinstance(weight, QTensor):
            input_format, options = weight.input_format, self._transform(weight)
            if extras is not None:
                options["input_scale"] = extras.input_scale
                options["output_format"] = extras.output_format and Format.parse(extras.output_format)
                options["output_scale"] = extras.output_scale
        return Projection(matrix, self.floats(bias, *stack, outputs), input_format, **options)

    def _transform(self, weight: QTensor) -> dict[str, Any]:
        transform, shape = weight._contents.transform, weight._contents.packed.shape
        transform.check_shapes(shape, shape)
        transform.check_values()
        tensors = transform.tensors
        if not all(t.is_contiguous() and t.device == weight.device and t.numel() for t in tensors.values()):
            raise self.refuse(weight, "has a transform whose tensors are empty, or not laid out as they were made")
        floats = {name: self.floats(tensor, *tensor.shape) for name, tensor in tensors.items() if name != "permutation"}
        return floats | {"permutation": transform.permutation, "rotation": transform.rotation}

    def linear(self, layer: Any) -> Projection:
        is_transposed = is_gpt2_conv(layer) and type(layer).__module__.startswith("transformers.")
        if not is_transposed:
            self.exactly(layer, nn.Linear, Linear)
        return self.projection(layer, "weight", layer.bias, is_transposed)

    def table(self, embedding: Any) -> Projection | None:
        """None for a table that only the layer itself can read."""
        if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
            raise self.refuse(embedding, "is not a plain embedding")
        weight = embedding.weight
        if weight.is_cpu and self.device.type != "cpu" and stays_on_host(embedding):
            return None
        if not isinstance(weight, QTensor):
            return Projection(self.matrix(weight)) if weight.is_contiguous() else None
        packed = weight._contents.packed
        if weight._contents.transform:
            return None
        if packed.encoding.layout == CANONICAL and weight.is_cpu and self.device.type == "cpu":  # As on disk.
            check_parts(packed)
            return Projection(packed) if packed.format.bits == 8 else None
        return Projection(self.matrix(weight))

    def lora(self, layer: Any) -> tuple[Any, list[tuple[Projection, Projection, float]]]:
        """The layer inside one of peft's LoRA layers, and the factors and scale of each adapter that it now adds."""
        if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
            return layer, []
        if layer.merged and layer.disable_adapters:
            raise self.refuse(layer, "has a disabled adapter that is still merged")
        is_added = not (layer.merged or layer.disable_adapters)
        names = [name for name in layer.active_adapters if is_added and name in layer.lora_A]
        if any(name in layer.lora_variant for name in names):
            raise self.refuse(layer, "has an unmerged variant of LoRA, such as DoRA")
        scales = {name: layer.scaling[name] * self.lora_scale for name in names}
        adapters = [(self.linear(layer.lora_A[n]), self.linear(layer.lora_B[n]), scales[n]) for n in names]
        return layer.base_layer, adapters
