"""Choosing codes and scales so that a model loses as little as it can, and measuring what it lost."""
