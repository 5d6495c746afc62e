"""Whole models: which weights to quantize, to what, and how the layers then run."""
