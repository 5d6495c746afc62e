"""Run a program on a GPU or an NPU: fused kernels, each tried before it is trusted, and captured decode steps."""

from qruntime._program.device.attention import attend_with_torch
from qruntime._program.device.executor import DeviceExecutor
from qruntime._program.device.fusion import Dataflow, Fusion, Rule, Tensors, whole
from qruntime._program.device.graphs import is_capturing
from qruntime._program.device.step import Step

__all__ = [
    "Dataflow",
    "DeviceExecutor",
    "Fusion",
    "Rule",
    "Step",
    "Tensors",
    "attend_with_torch",
    "is_capturing",
    "whole",
]
