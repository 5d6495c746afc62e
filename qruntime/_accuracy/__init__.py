"""Choosing codes and scales that lose as little as they can, and measuring the loss. Plain tensors only."""
