"""The `torch.library` ops: plain tensors in and out, every argument checked, then the chosen kernel.

Quantized data travels as three arguments: its parts, its encoding's tag and its shape.
"""
