"""Tensor and expert parallelism for quantized models, on torch.distributed. docs/distributed.md is the guide."""

from qruntime.distributed._experts import moe
from qruntime.distributed._model import load, load_into, parallelize
from qruntime.distributed._shards import shard

__all__ = ["load", "load_into", "moe", "parallelize", "shard"]
