"""Damaged files: each is refused with a CheckpointError that names it, or else loads as a model that runs."""

import contextlib
import random
import struct
import tracemalloc
import warnings

import numpy as np
import pytest

import qruntime as qr
from qruntime._checkpoints.gguf.container import read_header
from qruntime._checkpoints.opening import open_tokenizer
from tests.checkpoints.gguf import files
from tests.checkpoints.gguf.models import IDS, TEXT, exported, tiny

FAMILIES = ("llama-3", "gemma3", "gpt_oss", "phi3", "gpt2", "granitemoe", "qwen3_moe")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    kinds = zip(FAMILIES, ["pieces", "bytes"] * 4, strict=False)
    return {name: exported(tiny(name, "int4-g32"), folder / f"{name}.gguf", kind) for name, kind in kinds}


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


def record(name=b"w", shape=(32,), type=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


def array(kind, count):
    return header(keys=1) + string(b"k") + struct.pack("<IIQ", 9, kind, count)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Not found</html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(tensors=2**62), "the limit"),
        (header(keys=2**62), "the limit"),
        (header(keys=1) + struct.pack("<Q", 2**62), "the limit"),
        (header(keys=1) + string(b"k") + struct.pack("<IQ", 8, 2**62), "truncated"),
        (header(keys=1) + string(b"k") + struct.pack("<I", 99), "unknown type 99"),
        (header(keys=2) + (string(b"k") + struct.pack("<IB", 0, 1)) * 2, "key 'k' twice"),
        (header(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (array(8, 2**62), "the limit"),
        (array(0, 2**62), "truncated"),
        (array(9, 1), "unknown type 9"),
        (header(1) + string(b"w") + struct.pack("<I", 2**31), "axes"),
        (header(1) + record(shape=(2**32, 2**32)), r"2\*\*40"),
        (header(1) + record(shape=(2**20, 2**15)), "truncated"),
        (header(1) + record(type=77), "type number 77"),
        (header(1) + record(type=43), "F8_E4M3 is not supported"),
        (array(8, 3) + string(b"a") + struct.pack("<Q", 2**62), "truncated"),
        (header(1) + record(shape=(48,), type=2), "not whole Q4_0 blocks"),
        (header(1) + record(offset=3), "not aligned"),
        (header(1) + record(offset=2**63), "truncated"),
        (header(2) + record() * 2, "tensor 'w' twice"),
        (header(2) + record() + record(b"v", offset=32), "overlaps"),
        (header(), "architecture '' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_in_little_memory(content, cause, tmp_path):
    (file := tmp_path / "bad.gguf").write_bytes(content + bytes(512))
    tracemalloc.start()
    try:
        with pytest.raises(qr.CheckpointError, match=rf"bad\.gguf: .*{cause}"):
            qr.load(file)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_anywhere(sound, tmp_path):
    data = sound["gpt2"].read_bytes()
    for length in (0, 2, 10, 24, *range(30, len(data), len(data) // 40), len(data) - 40):
        (tmp_path / "cut.gguf").write_bytes(data[:length])
        with pytest.raises(qr.CheckpointError, match=r"cut\.gguf: .*truncated"):
            qr.load(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        ({}, {"general.architecture": "mamba"}, "'mamba' is not supported"),
        ({}, {"general.type": "adapter"}, "no whole model"),
        ({}, {"prism.hadamard.version": 1}, "rotated"),
        ({}, {"llama.attention.causal": False}, "causal"),
        ({}, {"llama.block_count": None}, "block_count is missing"),
        ({}, {"llama.block_count": 10**9}, "the limit is 1024"),
        ({}, {"llama.block_count": 1}, "no place for blk.1"),
        ({}, {"llama.block_count": 3}, "missing keys.*layers.2"),
        ({}, {"llama.embedding_length": 2**30}, "has the shape"),
        ({}, {"llama.attention.key_length": 2**30}, "the limit"),
        ({}, {"llama.attention.head_count": "four"}, "head_count must be"),
        ({}, {"llama.attention.head_count_kv": np.int32([2, 4])}, "head_count_kv must be one"),
        ({}, {"llama.attention.layer_norm_rms_epsilon": float("nan")}, "epsilon must be"),
        ({}, {"llama.rope.scaling.type": "novel"}, "'novel'"),
        ({"rope_freqs.weight": np.zeros(8, np.float32)}, {}, "positive"),
        ({"blk.0.attn_q.scale": np.ones(1, np.float32)}, {}, "no place for blk.0.attn_q.scale"),
        ({"blk.0.attn_q.weight": (np.zeros((64, 80), np.uint8), "Q8_1")}, {}, "Q8_1 is not supported"),
        ({"blk.0.attn_q.weight": np.zeros((64, 64), np.int32)}, {}, "int32"),
    ],
)
def test_metadata_and_tensors_that_make_no_model(tensors, keys, cause, sound, tmp_path):
    with pytest.raises(qr.CheckpointError, match=rf"bad\.gguf: .*{cause}"):
        qr.load(files.changed(sound["llama-3"], tmp_path / "bad.gguf", tensors, keys))


VALUES = [None, True, -1, 0, 1, 2, 3, 7, 64, 2**31 - 1, 2**40, 0.5, 1e30, float("nan"), float("inf"), "junk", "yarn"]
VALUES += [["a"], ["", "a b"], np.int32([0]), np.int32([2, 4]), np.float32([np.nan] * 416), np.bool_([True] * 416)]
UNUSUAL_KEYS = ("expert_count", "attention.sliding_window", "attention.sliding_window_pattern", "rope.scaling.type")
UNUSUAL_KEYS += ("rope.scaling.factor", "rope.scaling.attn_factor", "rope.scaling.original_context_length")


def damage_bytes(source, file, draw):
    data, (_, tensors) = bytearray(source.read_bytes()), read_header(source)
    end = min(tensor.start for tensor in tensors.values())
    for _ in range(draw.choice([1, 1, 4])):  # The tokenizer is in the middle, and would take most of the hits.
        at = draw.choice([draw.randrange(900), draw.randrange(end), end - 1 - draw.randrange(2500)])
        data[at] = draw.choice([0, 1, 255, draw.randrange(256), data[at] ^ 1])
    file.write_bytes(data)


def damage_keys(source, file, draw):
    keys = read_header(source)[0].values
    names = [*keys, *(f"{keys['general.architecture']}.{key}" for key in UNUSUAL_KEYS), "split.count"]
    names.remove("general.architecture")
    files.changed(source, file, keys={draw.choice(names): draw.choice(VALUES)})


def damage_tensors(source, file, draw):
    name, tensor = draw.choice(list(read_header(source)[1].items()))
    shape = tensor.value_shape
    shape = draw.choice([shape, shape[::-1], (1, *shape), shape[1:], (0, *shape[1:]), (shape[0] + 1, *shape[1:])])
    options = [None, np.ones(shape, np.float32), np.ones(shape, np.int8), np.ones(shape, np.float64)]
    if shape and 0 not in shape and shape[-1] % 32 == 0:
        options += [files.random_blocks(type, shape) for type in ("Q5_1", "IQ4_NL", "MXFP4")]
    files.changed(source, file, {name: draw.choice(options)})


@pytest.mark.parametrize("damage", [damage_bytes, damage_keys, damage_tensors])
@pytest.mark.parametrize(
    "seeds", [range(35), pytest.param(range(35, 300), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_seeded_damage(damage, seeds, sound, tmp_path):
    refused = 0
    for seed in seeds:
        damage(sound[FAMILIES[seed % len(FAMILIES)]], file := tmp_path / f"{seed}.gguf", random.Random(seed))
        try:
            with warnings.catch_warnings(action="ignore"):
                assert qr.load(file)(IDS[:, :4]).logits.shape[:2] == (1, 4)
                with contextlib.suppress(qr.CheckpointError):
                    assert open_tokenizer(file)(TEXT).input_ids
        except qr.CheckpointError as error:
            assert str(file) in str(error)
            refused += 1
        file.unlink()
    assert 0 < refused < len(seeds)
