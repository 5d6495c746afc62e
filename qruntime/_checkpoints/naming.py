"""Give a checkpoint's entries the names that the model has for them."""

import collections
import copy
import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qruntime._checkpoints import fusing
from qruntime._checkpoints.entry_checks import entry_error
from qruntime._checkpoints.files.entries import Entry, ExtrasEntry, PlainEntry, QuantizedEntry, SpareEntry
from qruntime._checkpoints.slots import Slot, derived_buffers
from qruntime._model.hf_libraries import ignored_keys, library_of, rename_old_keys
from qruntime._tensor.arrangement import PLAIN, TRANSPOSED

Slots = dict[str, Slot]

# In a file that holds a whole pipeline, the denoiser is under the first prefix and the rest under the others.
_DENOISER = "model.diffusion_model."
_OTHER_COMPONENTS = ("vae.", "first_stage_model.", "text_encoders.", "cond_stage_model.", "conditioner.")
_OLD_BUFFERS = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$"
_COMFYUI_KERNEL_CHOICE = r"(^|\.)comfy_attention\.config$"
# Layers that draft further tokens, for speculative decoding: blocks that follow the model's own, or a module apart.
_PREDICTION_LAYER = re.compile(r"(.*\blayers\.\d+\.)(?:enorm|hnorm|eh_proj)\.|((?:\w+\.){0,2}mtp(?:_\w+)?\.)")
_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(\w+)\.weight")
_EXPERT_PIECES = {
    ("gate_up_proj", "gate_up"): (("gate_proj", "up_proj"), ("w1", "w3")),
    ("up_proj",): (("up_proj",),),
    ("down_proj", "down"): (("down_proj",), ("w2",)),
}


def _renamed(entry: Any, name: str) -> Any:
    return entry if entry.name == name else dataclasses.replace(entry, name=name)


def _by_expert(columns: list[list[fusing.Weight]], name: str) -> list[list[fusing.Weight]]:
    """From all the gates and all the ups, to the gate and up of each expert."""
    numbered = [{int(re.findall(r"\.(\d+)\.", entry.name)[-1]): entry for entry in column} for column in columns]
    first = next(entry for column in columns for entry in column)
    count = max(map(len, columns))
    if absent := [expert for expert in range(count) if any(expert not in column for column in numbered)]:
        raise entry_error(first, f"expert {absent[0]} of {name} is missing, or some of it")
    return [[column[expert] for column in numbered] for expert in range(count)]


def _stack_loose_experts(entries: list[Entry], slots: Slots) -> list[Entry]:
    """Experts under their usual names, which no rule of transformers has claimed."""
    loose: dict[str, dict[str, list[fusing.Weight]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for entry in entries:
        if (
            entry.name not in slots
            and not isinstance(entry, ExtrasEntry)
            and (found := _ONE_EXPERT.fullmatch(entry.name))
        ):
            loose[found[1]][found[3]].append(entry)
    stacks: list[Entry] = []
    used: set[str] = set()
    for module, pieces in loose.items():
        for attributes, spellings in _EXPERT_PIECES.items():
            name = next((name for name in (f"{module}.{each}" for each in attributes) if name in slots), None)
            words = next((words for words in spellings if pieces.keys() >= set(words)), None)
            if name and words and slots[name].tensor.dim() == 3 and slots[name].expected.arrangement == PLAIN:
                columns = [pieces[word] for word in words]
                stacks.append(fusing.stack_experts(name, _by_expert(columns, name), slots[name].expected))
                used.update(entry.name for column in columns for entry in column)
    return [entry for entry in entries if entry.name not in used] + stacks


def _convert_plain(model: Any, converter: Any, name: str, sources: dict[str, list[Any]]) -> list[Entry]:
    """Let transformers convert float tensors: first without values, to learn what comes out."""

    def run(read: Callable[[PlainEntry], Tensor]) -> dict[str, Tensor]:
        fresh = copy.deepcopy(converter)
        for pattern, entries in sources.items():
            for entry in entries:
                fresh.add_tensor(name, entry.name, pattern, read(entry))
        results = fresh.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def reader(key: str) -> Callable[[], Tensor]:
        return lambda: run(lambda entry: entry.read())[key].clone(memory_format=torch.contiguous_format)

    first = next(iter(sources.values()))[0]
    try:
        outputs = run(lambda entry: torch.empty(entry.shape, dtype=entry.dtype, device="meta"))
    except (IndexError, KeyError, RuntimeError, ValueError) as error:
        raise entry_error(first, f"its shape does not fit {name}: {error}") from error
    return [PlainEntry(key, first.file, tuple(t.shape), t.dtype, reader(key)) for key, t in outputs.items()]


def _may_be_transposed(converter: Any) -> bool:
    """Whether it is the rule for stacks of experts that some checkpoints store as `[E, K, N]`, and others do not."""
    return [(type(op).__name__, vars(op)) for op in converter.operations] == [
        ("Transpose", {"dim0": 1, "dim1": 2, "check_dims": True})
    ]


def _oriented(stacks: dict[str, Any], slots: Slots) -> list[Entry]:
    """A square stack does not show how it is stored, but its neighbour then does."""

    def is_transposed(name: str) -> bool:
        stack, wanted = stacks[name], slots[name].expected.shape
        shape = stack.shape if isinstance(stack, PlainEntry) else stack.stored_shape
        return shape != wanted and shape == TRANSPOSED.stored_shape(wanted)

    modules = {name.rpartition(".")[0] for name in stacks if is_transposed(name)}
    return [
        fusing.transposed(name, stack) if name.rpartition(".")[0] in modules else _renamed(stack, name)
        for name, stack in stacks.items()
    ]


def _convert(model: Any, slots: Slots, converter: Any, name: str, sources: dict[str, list[Any]]) -> list[Entry]:
    """What one of transformers' converters makes of the entries that it matched, by source pattern."""
    steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
    columns = [sources.get(pattern, []) for pattern in converter.source_patterns]
    flat = [entry for column in columns for entry in column]
    is_quantized = any(isinstance(entry, QuantizedEntry) for entry in flat)
    if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]) and (
        slots[name].expected.arrangement == PLAIN and slots[name].tensor.dim() == 3
    ):
        return [fusing.stack_experts(name, _by_expert(columns, name), slots[name].expected)]
    if not is_quantized and steps == [("Concatenate", 0)] and slots[name].is_lookup_table:
        return [fusing.concatenate(name, flat)]
    if not is_quantized:
        return _convert_plain(model, converter, name, sources)
    if steps == [("Concatenate", 0)]:
        return [fusing.join(name, flat)]
    names = [name.replace(converter.target_patterns[0], target) for target in converter.target_patterns]
    if steps in ([("Chunk", 0)], [("Split", 0)]) and all(each in slots for each in names):
        return list(fusing.split(flat[0], {each: slots[each].expected.shape for each in names}))
    operations = ", ".join(operation for operation, _ in steps)
    raise entry_error(flat[0], f"transformers would rearrange it ({operations}), which is not supported when quantized")


def _for_transformers(model: Any, entries: list[Entry], slots: Slots, has_model_names: bool) -> list[Entry]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules = [] if has_model_names else get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    pending: dict[str, dict[str, list[Entry]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    stacks: dict[str, Entry] = {}
    result = []
    for entry in sorted(entries, key=lambda entry: dot_natural_key(entry.name)):
        name, pattern = rename_source_key(entry.name, renamings, converters, model.base_model_prefix, slots)
        if name not in slots:
            result.append(entry if entry.name in slots or pattern else _renamed(entry, name))
        elif pattern is None:
            result.append(_renamed(entry, name))
        elif _may_be_transposed(by_pattern[pattern]) and name not in stacks:
            stacks[name] = entry
        else:
            pending[name][pattern].append(entry)
    for name, sources in pending.items():
        result += _convert(model, slots, by_pattern[next(iter(sources))], name, sources)
    return result + _oriented(stacks, slots)


def _translate(model: Any, entries: list[Entry], slots: Slots, has_model_names: bool) -> list[Entry]:
    library = library_of(model)
    if library == "transformers":
        entries = _for_transformers(model, entries, slots, has_model_names)
    elif library == "diffusers" and not has_model_names:
        by_name = {entry.name: entry for entry in entries}
        rename_old_keys(model, by_name)
        entries = [_renamed(entry, name) for name, entry in by_name.items()]
    return _stack_loose_experts(entries, slots)


def _without_prefix(entries: list[Entry], slots: Slots) -> list[Entry]:
    """Take off the prefix that hides the most of the model's names."""
    votes: collections.Counter[str] = collections.Counter()
    for entry in entries:
        dots = (dot.end() for dot in re.finditer(r"\.", entry.name))
        votes.update(entry.name[:end] for end in dots if entry.name[end:] in slots)
    prefix = votes.most_common(1)[0][0] if votes else ""
    others = _OTHER_COMPONENTS if prefix == _DENOISER else ()
    return [_renamed(e, e.name.removeprefix(prefix)) for e in entries if not e.name.startswith(others)]


def prediction_prefixes(names: Iterable[str]) -> tuple[str, ...]:
    """Those of the names of a multi-token prediction head."""
    return tuple({found[1] or found[2] for name in names if (found := _PREDICTION_LAYER.match(name))})


def _without_prediction_layers(entries: list[Entry], slots: Slots) -> list[Entry]:
    """Ordinary decoding needs none, and a model that does has places for them."""
    if any(map(_PREDICTION_LAYER.match, slots)):
        return entries
    prefixes = prediction_prefixes(entry.name for entry in entries)
    return [entry for entry in entries if entry.name in slots or not entry.name.startswith(prefixes)]


def _without_leftovers(model: nn.Module, entries: list[Entry], slots: Slots, has_model_names: bool) -> list[Entry]:
    """Drop what is known to be harmless: spares, tables that the model now computes, and the zero biases of GPTQ."""
    if has_model_names:
        return entries
    patterns = [_OLD_BUFFERS, *ignored_keys(model)]
    derived = derived_buffers(model)

    def is_harmless(entry: Entry) -> bool:
        if isinstance(entry, SpareEntry) or re.search(_COMFYUI_KERNEL_CHOICE, entry.name):
            return True
        if entry.name in derived or (library_of(model) and any(re.search(each, entry.name) for each in patterns)):
            return True
        return isinstance(entry, PlainEntry) and entry.name.endswith(".bias") and not entry.read().float().any()

    return [entry for entry in entries if entry.name in slots or not is_harmless(entry)]


def match_names(model: nn.Module, entries: list[Entry], slots: Slots, has_model_names: bool) -> list[Entry]:
    """Entries that match nothing are kept. Our own files have the model's names, so only prefixes apply to them."""

    def attempt(entries: list[Entry]) -> list[Entry]:
        return _without_leftovers(model, _translate(model, entries, slots, has_model_names), slots, has_model_names)

    def filled(entries: list[Entry]) -> int:
        return sum(entry.name in slots for entry in entries)

    entries = _without_prediction_layers(entries, slots)
    direct = attempt(entries)
    if filled(direct) == len(direct):
        return direct
    return max(direct, attempt(_without_prefix(entries, slots)), key=filled)
