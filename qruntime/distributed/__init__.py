"""Tensor and expert parallelism for quantized models, on torch.distributed. docs/distributed.md is the guide."""

from qruntime.distributed._experts import moe
from qruntime.distributed._model import parallelize
from qruntime.distributed._shards import shard

__all__ = ["moe", "parallelize", "shard"]
