"""A bad checkpoint raises CheckpointError with the file and the cause, and the model stays as it was."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qruntime as qr
from tests.checkpoints.helpers import (
    Plain,
    add_extras,
    assert_untouched,
    edit_json,
    edit_record,
    float_model,
    quantized_model,
    rewrite,
    snapshot,
)


@pytest.fixture(scope="module", params=["plain", "llama", "mixtral", "dit", "unet"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model, _ = quantized_model(request.param)
    qr.save(model, folder, max_shard_size=sum(weight.nbytes for weight in model.parameters()) // 2)
    return request.param, folder


def last_weight(folder):
    """The last quantized weight, so that all the others could have been put in before the fault shows."""
    names = json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"]
    name = [name for name in names if name.endswith(".data")][-1].removesuffix(".data")
    return folder / names[name], name


def forget(folder, name):
    index = next(folder.glob("*.index.json"))
    names = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map={key: file for key, file in names.items() if not key.startswith(name)})


def truncated(file, name):
    file.write_bytes(file.read_bytes()[:-1])
    return "truncated"


def truncated_header(file, name):
    file.write_bytes(file.read_bytes()[:20])
    return "truncated"


def missing_shard(file, name):
    file.unlink()
    return "missing"


def missing_shard_and_index(file, name):
    next(file.parent.glob("*.index.json")).unlink()
    return missing_shard(file, name)


def wrong_shape(file, name):
    rewrite(file, lambda tensors: tensors.update({f"{name}.scale": tensors[f"{name}.scale"][:-1].clone()}))
    return f"{name}.scale: has the shape"


def unknown_key(file, name):
    rewrite(file, lambda tensors: tensors.update({"stray.weight": torch.ones(2)}))
    return "unknown keys.*stray.weight"


def missing_scale(file, name):
    rewrite(file, lambda tensors: tensors.pop(f"{name}.scale"))
    return f"{name}.scale"


def newer_version(file, name):
    rewrite(file, lambda tensors: None, qruntime_format_version="9")
    return "format version is 9.*upgrade"


def unknown_format(file, name):
    rewrite(file, lambda tensors: edit_record(tensors, name, format="int99"))
    return "int99"


def unknown_field(file, name):
    rewrite(file, lambda tensors: edit_record(tensors, name, rotation="hadamard"))
    return "rotation"


FAULTS = [
    truncated,
    truncated_header,
    missing_shard,
    missing_shard_and_index,
    wrong_shape,
    unknown_key,
    missing_scale,
    newer_version,
    unknown_format,
    unknown_field,
]


def test_faults_name_the_file_and_the_cause(saved, tmp_path):
    name, original = saved
    model, _ = float_model(name)
    before = snapshot(model)
    for fault in FAULTS:
        folder = shutil.copytree(original, tmp_path / fault.__name__)
        file, weight = last_weight(folder)
        cause = fault(file, weight)
        with pytest.raises(qr.CheckpointError, match=f"{file.name}: .*{cause}"):
            qr.load_into(model, folder)
        if name != "plain":
            with pytest.raises(qr.CheckpointError, match=f"{file.name}: .*{cause}"):
                qr.load(folder)
    assert_untouched(model, before)


def test_a_missing_weight(saved, tmp_path):
    folder = shutil.copytree(saved[1], tmp_path / "copy")
    file, name = last_weight(folder)
    rewrite(file, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(name)])
    forget(folder, name)
    with pytest.raises(qr.CheckpointError, match=f"missing keys.*{name}"):
        qr.load_into(float_model(saved[0])[0], folder)


def test_a_model_of_another_shape(tmp_path):
    qr.save(quantized_model("plain")[0], tmp_path)
    model = Plain()
    model.last = torch.nn.Linear(20, 7)  # The codes of 20 inputs and of 21 have as many scales.
    with pytest.raises(qr.CheckpointError, match=r"last.weight: has the shape \(7, 21\), but the model expects"):
        qr.load_into(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("weight.input_permutation", torch.zeros(21, dtype=torch.int64), "not a permutation"),
        ("weight.low_rank_up", torch.ones(7, 3), "do not fit"),
        ("extras.output_scale", torch.ones(()).to(torch.float8_e4m3fn), "not one float"),
        ("extras.input_scale", torch.ones(()), "no input format"),
    ],
)
def test_faults_that_show_only_when_a_layer_is_read(name, value, cause, tmp_path):
    model, _ = quantized_model("plain", "w4a16")
    add_extras(model.last)
    qr.save(model, tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda tensors: tensors.update({f"last.{name}": value}))
    other = Plain()
    before = snapshot(other)
    with pytest.raises(qr.CheckpointError, match=rf"last\.weight: .*{cause}"):
        qr.load_into(other, tmp_path)
    assert_untouched(other, before)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(quantization_config=dict(quant_method="qruntime", format_version=9)), "config.json.*version is 9"),
        (dict(vocab_size=2**40), "but the model expects"),
        (dict(num_hidden_layers=10**9), "config.json: num_hidden_layers"),
        (dict(hidden_size="wide"), "config.json: no model can be built"),
        (dict(model_type="custom", auto_map={"AutoModel": "code.Model"}), "config.json.*never run"),
        (dict(architectures=["pipeline"]), "config.json.*no model named pipeline"),
    ],
)
def test_bad_configs(changes, cause, tmp_path):
    qr.save(quantized_model("llama")[0], tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(qr.CheckpointError, match=cause):
        qr.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.gguf", b"GGUF" + bytes(40), "GGUF"),
        ("pytorch_model.bin", b"PK\x03\x04" + bytes(40), "pickled"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "../w.safetensors"}}', "outside the folder"),
        ("model.safetensors.index.json", b'{"weight_map": ', "not valid JSON"),
    ],
)
def test_files_that_are_something_else(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(qr.CheckpointError, match=f"{name}: .*{cause}"):
            qr.load_into(Plain(), path)


def test_paths_with_no_model(tmp_path):
    with pytest.raises(qr.CheckpointError, match="absent: no such file or folder"):
        qr.load(tmp_path / "absent")
    with pytest.raises(qr.CheckpointError, match="no safetensors files"):
        qr.load(tmp_path)
    qr.save(Plain(), tmp_path)
    with pytest.raises(qr.CheckpointError, match="use load_into"):
        qr.load(tmp_path)


def test_integer_weights_without_scales_are_not_taken_for_floats(tmp_path):
    qr.save(Plain(), tmp_path)
    codes = {"last.weight": torch.ones(7, 21, dtype=torch.int8)}
    rewrite(tmp_path / "model.safetensors", lambda tensors: tensors.update(codes))
    with pytest.raises(qr.CheckpointError, match=r"last\.weight: is torch\.int8 with no scales"):
        qr.load_into(Plain(), tmp_path)


def test_any_value_in_a_record_loads_or_is_refused(tmp_path):
    qr.save(quantized_model("plain")[0], tmp_path / "clean")
    odd = [None, True, -1, 0, 3, 2**70, 1.5, "", "conv", "transposed", "int8", [], [0], [7, 21, 1], ["a"], [[1]], {}]
    fields = ["format", "shape", "dtype", "arrangement", "groups", "input_format"]

    @given(st.sampled_from(["last.weight", "up.weight"]), st.sampled_from(fields), st.sampled_from(odd))
    def check(name, field, value):
        file = shutil.copyfile(tmp_path / "clean/model.safetensors", tmp_path / "model.safetensors")
        rewrite(file, lambda tensors: edit_record(tensors, name, **{field: value}))
        try:
            weight = qr.load_into(Plain(), file).get_parameter(name)
        except qr.CheckpointError as error:
            assert name in str(error)
        else:
            assert weight.dequantize().shape == weight.shape

    check()
