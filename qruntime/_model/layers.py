"""The subclass that a plain `nn.Linear` becomes when its weight is quantized. Pickled models name it here."""

from torch import Tensor, nn
from torch.compiler import is_compiling

from qruntime._api.shortcut import THE_WEIGHTS_OWN, try_shortcut


class Linear(nn.Linear):
    """The same layer, with a shorter way to its kernel.

    `Module.__getattr__`, `F.linear` and `__torch_function__` together take 6% of a small model's decoding time.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not is_compiling():
            own = self._parameters
            if "bias" in own:  # Pruning and parametrizations move a tensor out of there.
                y = try_shortcut(input, own.get("weight"), None, own["bias"], THE_WEIGHTS_OWN, None)
                if y is not None:
                    return y
        return super().forward(input)
