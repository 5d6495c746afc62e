import json
import subprocess
import sys

import pytest
import torch

import qruntime as qr
from qruntime._cli.main import main
from tests.checkpoints.helpers import files, float_model, formats, output, quantized_model, rewrite

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "granitemoe", "dit", "unet"])
def test_it_gives_what_quantize_model_gives(name, tmp_path, capsys):
    model, inputs = float_model(name)
    model.save_pretrained(tmp_path / "float")
    (tmp_path / "float/tokenizer.json").write_text("{}")
    assert quantize(tmp_path / "float", "--scheme", "w4a8", "--skip", "*.0.*", "-o", tmp_path / "out", "--json") == 0
    report = qr.quantize_model(model, "w4a8", skip="*.0.*")
    result = json.loads(capsys.readouterr().out)
    assert (sum(result["weights"].values()), result["bytes_after"]) == (len(report.converted), report.bytes_after)
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"
    assert torch.equal(output(qr.load(tmp_path / "out"), inputs), output(model, inputs))


def test_a_head_that_differs_from_its_tied_embedding(tmp_path):
    model, _ = float_model("llama")
    model.save_pretrained(tmp_path / "float")
    head = -model.lm_head.weight.detach()
    rewrite(tmp_path / "float/model.safetensors", lambda tensors: tensors.update({"lm_head.weight": head}))
    assert quantize(tmp_path / "float", "--scheme", "int8", "--method", "round", "-o", tmp_path / "out") == 0
    loaded = qr.load(tmp_path / "out")
    assert torch.equal(loaded.lm_head.weight.codes, qr.quantize(head, "int8").codes)
    assert torch.equal(loaded.model.embed_tokens.weight, -head)


def test_it_converts_to_compressed_tensors_and_back(tmp_path):
    model, inputs = quantized_model("mixtral", "int4-g16")
    qr.save(model, tmp_path / "ours")
    assert quantize(tmp_path / "ours", "-o", tmp_path / "theirs", "--format", "compressed-tensors") == 0
    config = json.loads((tmp_path / "theirs/config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert quantize(tmp_path / "theirs", "-o", tmp_path / "again") == 0
    loaded = qr.load(tmp_path / "again")
    assert formats(loaded) == formats(model)
    assert torch.equal(output(loaded, inputs), output(model, inputs))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("./float --base ./float -o out", "--base is for the folder of an adapter"),
        ("./float -o out --scheme w5a5", "unknown scheme"),
        ("./float -o float --scheme w4a8", "own folder"),
        ("./float -o float/config.json/out --scheme w4a8", "is a file"),
        ("./float -o out --scheme w4a8 --max-shard-size 0", "shard size"),
        ("./quantized -o out --scheme w4a8", "already quantized"),
        ("./quantized -o out --skip lm_head", "already quantized"),
        ("./float --output= --scheme w4a8", "the path is empty"),
        ("https://huggingface.co/a/b -o out", "give its id"),
        ("./absent -o out --scheme w4a8", "no such file or folder"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    qr.save(float_model("llama")[0], "float")
    qr.save(quantized_model("llama")[0], "quantized")
    before = files(tmp_path)
    assert quantize(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and files(tmp_path) == before


def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qr.save(model := float_model("llama")[0], ".")
    for call in (qr.load, qr.load_tokenizer, lambda path: qr.load_into(model, path), lambda path: qr.save(model, path)):
        with pytest.raises(ValueError, match="the path is empty"):
            call("")


@pytest.mark.parametrize(
    ("name", "scheme", "cause"),
    [("llama", "int4-g24", "do not divide"), ("llama", "nf4", "has no nf4"), ("gpt2", "auto", "no transposed")],
)
def test_an_export_is_refused_before_the_conversion(name, scheme, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("qruntime._conversion.driver.convert_model", None)
    monkeypatch.setattr("qruntime._frontend.StoredModel.load_converting", None)
    qr.save(model := float_model(name)[0], tmp_path / "float")
    assert quantize(tmp_path / "float", "-o", tmp_path / "out", "--scheme", scheme, "--format=compressed-tensors") == 1
    assert cause in capsys.readouterr().err
    with pytest.raises(qr.CheckpointError, match=cause):
        qr.save(model, tmp_path / "out", scheme=scheme, format="compressed-tensors")


def peak_bytes(code):
    """The peak resident memory of a new process that runs the code, after the imports that loading Granite needs."""
    imports = "import torch, qruntime as qr, qruntime._cli.main as cli; from transformers import GraniteMoeForCausalLM"
    report = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line))"
    done = subprocess.run([sys.executable, "-c", f"{imports}\n{code}\n{report}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-2]) * 1024


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_granite_in_bounded_memory(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        granite = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:
        pytest.skip(f"{GRANITE} cannot be downloaded: {error}")
    out, logits = str(tmp_path / "out"), "(torch.arange(100, 116)[None]).logits.detach()"
    idle = peak_bytes("")
    quantizing = peak_bytes(f"""
import qruntime._cli.quantize as command
save = command.save_with
def save_and_run(model, *arguments):
    save(model, *arguments)
    torch.save(model{logits}, "{tmp_path}/before.pt")
command.save_with = save_and_run
assert cli.main(["quantize", "{granite}", "--scheme", "w4a8", "-o", "{out}"]) == 0
""")
    loading = peak_bytes(f"torch.save(qr.load('{out}'){logits}, '{tmp_path}/after.pt')")
    size = sum(file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors"))
    print(f"size {size:,}; idle {idle:,}; above idle: quantize {quantizing - idle:,}, load {loading - idle:,}")
    assert torch.equal(torch.load(tmp_path / "before.pt"), torch.load(tmp_path / "after.pt"))
    assert max(quantizing, loading) - idle <= 1.5 * size + 10**9
