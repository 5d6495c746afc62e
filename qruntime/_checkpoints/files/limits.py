"""How large a model a config may ask for. Even without weights, a billion layers would fill the memory.

Each limit grows with the files, so that it refuses a config that cannot be theirs, and never a large model.
"""

import re
from typing import Any

from qruntime._checkpoints.files.source import Source

# Config classes and constructors make a list, or a module, for each of these.
_LAYERS = re.compile(r".*(layers?|blocks|depths?|stages|layers_per_block)")
_LISTS_OF_LAYERS = re.compile(r".*(depths?|layers_per_block|num_(\w+_)?(layers|blocks)|attention_types)")
_ROWS = re.compile(r".*(experts|labels)")
_PLAUSIBLE_LAYERS = 1024
_PLAUSIBLE_ROWS = 100_000
_PLAUSIBLE_PARAMETERS = 2048
_PARAMETERS_PER_TENSOR = 4  # A fused tensor is split into several, and a tied one is made anew for each owner.
_PLAUSIBLE_TABLE_BYTES = 2 << 30


def _check_count(key: str, count: float, is_listed: bool, source: Source) -> None:
    if (_LISTS_OF_LAYERS if is_listed else _LAYERS).fullmatch(key):
        limit = max(_PLAUSIBLE_LAYERS, len(source.tensors))
    elif _ROWS.fullmatch(key):
        limit = max(_PLAUSIBLE_ROWS, *(max(tensor.shape, default=0) for tensor in source.tensors.values()), 0)
    else:
        return
    if count > limit:
        raise source.error(f"{key} is {count}, and the limit for these files is {limit}", "config.json")


def check_counts(source: Source) -> None:
    """Before any library reads the config."""
    pending: list[tuple[str, Any, bool]] = [("", source.config, False)]
    while pending:
        key, value, is_listed = pending.pop()
        if isinstance(value, dict):
            pending += [(name, each, False) for name, each in value.items()]
        elif isinstance(value, list):
            pending += [(key, each, True) for each in value]
        elif isinstance(value, int | float) and value > _PLAUSIBLE_LAYERS:
            _check_count(key, value, is_listed, source)


def check_parameter_count(source: Source, count: int) -> None:
    """While the model is being built. This ends a constructor's loop, whatever the config calls its length."""
    if count > _PLAUSIBLE_PARAMETERS + _PARAMETERS_PER_TENSOR * len(source.tensors):
        cause = f"the model has {count} parameters or more, but the files have only {len(source.tensors)} tensors"
        raise source.error(cause, "config.json")


def check_tables(source: Source, sizes: dict[str, int]) -> None:
    """The bytes of each buffer that the model computes for itself, such as a mask. Nothing in the files bounds them."""
    limit = max(_PLAUSIBLE_TABLE_BYTES, sum(tensor.nbytes for tensor in source.tensors.values()))
    if (total := sum(sizes.values())) > limit:
        largest = max(sizes, key=sizes.__getitem__)
        raise source.error(f"tables such as {largest} take {total:,} bytes, and the limit is {limit:,}", "config.json")
