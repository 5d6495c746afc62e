"""Run a program that has no cache, and so takes each sequence whole."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qruntime._lowering.weights import Unsupported
from qruntime._program import TOKENS, Batch, Program, RunProgram

_ROWS = 1152  # Sequences go in chunks of about this many tokens, which bounds the scratch memory.


def require_encoder(config: Any) -> None:
    if getattr(config, "is_decoder", False) or getattr(config, "is_causal", None) is not None:
        raise Unsupported("it is configured as a decoder")


def run_whole_sequences(
    program: Program, run: RunProgram, inputs: Mapping[str, Tensor], counts: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """`counts` says how many rows of each kind every sequence has."""
    lengths = counts[TOKENS]
    if len(lengths) == 1 or sum(lengths) <= _ROWS:
        return run(inputs, Batch(counts))
    results, starts = [], dict.fromkeys(counts, 0)
    for chunk in _chunks(lengths):
        batch = Batch({rows: each[chunk] for rows, each in counts.items()})
        own = {name: inputs[name].narrow(0, starts[x.rows], batch.totals[x.rows]) for name, x in program.inputs.items()}
        results.append(run(own, batch))
        starts = {rows: start + batch.totals[rows] for rows, start in starts.items()}
    return {name: torch.cat([outputs[name] for outputs in results]) for name in program.outputs}


def _chunks(lengths: tuple[int, ...]) -> Iterator[slice]:
    """Runs of sequences with about the same number of tokens."""
    total = sum(lengths)
    size, first, taken = total / -(-total // _ROWS), 0, 0
    for index, length in enumerate(lengths):
        taken += length
        if index + 1 == len(lengths) or taken + lengths[index + 1] / 2 > size:
            yield slice(first, index + 1)
            first, taken = index + 1, 0
