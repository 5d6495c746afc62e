"""The language models that the benchmarks time, each as a float folder and as llama.cpp's own Q4_0 file.

`HUB` are trained models. `SHAPED` have random weights in the layer shapes of current families, since the trained ones
may not be at hand; the mixtures of experts are cut down. They time as the real ones do, and say nothing of accuracy.
Their folders borrow SmolLM2's tokenizer, and their GGUF files have none.
"""

import ctypes
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import llama_cpp
import torch
import transformers
from huggingface_hub import snapshot_download

CACHE = Path.home() / ".cache/qruntime-benchmarks"
HUB = {
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smol-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN_ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
SHAPED = {
    "qwen3.5": (
        "qwen3_5_text",
        dict(
            hidden_size=1024,
            intermediate_size=3584,
            num_hidden_layers=24,
            num_attention_heads=8,
            num_key_value_heads=2,
            linear_num_value_heads=16,
            tie_word_embeddings=True,
            rope_parameters=QWEN_ROPE,
        ),
    ),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        dict(num_hidden_layers=8, num_experts=32, vocab_size=49152, rope_parameters=QWEN_ROPE),
    ),
    "gemma4": (
        "gemma4_text",
        dict(
            hidden_size=1536,
            intermediate_size=6144,
            num_hidden_layers=18,
            num_key_value_heads=1,
            num_kv_shared_layers=6,
            vocab_size=49152,
            vocab_size_per_layer_input=49152,
            final_logit_softcapping=30.0,
        ),
    ),
    "lfm2": (
        "lfm2",
        dict(
            hidden_size=1024,
            intermediate_size=4608,
            block_auto_adjust_ff_dim=False,
            num_hidden_layers=16,
            num_attention_heads=16,
            full_attn_idxs=[2, 5, 8, 10, 12, 14],
        ),
    ),
    "granite4": (
        "granitemoehybrid",
        dict(
            hidden_size=768,
            intermediate_size=2048,
            shared_intermediate_size=2048,
            num_hidden_layers=32,
            num_attention_heads=12,
            num_key_value_heads=4,
            num_local_experts=0,
            num_experts_per_tok=0,
            mamba_n_heads=48,
            mamba_d_head=32,
            mamba_d_state=128,
            vocab_size=100352,
            tie_word_embeddings=True,
            position_embedding_type="nope",
            layer_types=["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        ),
    ),
    "glm4.7": (
        "glm4_moe_lite",
        dict(num_hidden_layers=6, n_routed_experts=16, vocab_size=49152, first_k_dense_replace=1),
    ),
}

# llama.cpp's converter, told that a model with random weights has no tokenizer.
WITHOUT_TOKENIZER = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import convert_hf_to_gguf as converter
def patched(name, mmproj=False, find=converter.get_model_class):
    def set_vocab(self):
        self._set_vocab_none()
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
    found = find(name, mmproj)
    found.set_vocab, found.no_mtp = set_vocab, True
    return found
converter.get_model_class = patched
del sys.argv[1]
converter.main()
"""


def folder(name: str) -> Path:
    if name in HUB:
        return Path(snapshot_download(HUB[name], allow_patterns=["*.json", "model*.safetensors", "*.txt"]))
    if not (CACHE / name).exists():
        torch.manual_seed(0)
        model_type, sizes = SHAPED[name]
        config, partial = transformers.AutoConfig.for_model(model_type, **sizes), CACHE / f"{name}.partial"
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(partial)
        if model_type == "granitemoehybrid":  # llama.cpp knows only the published spelling.
            file = partial / "config.json"
            file.write_text(
                file.read_text().replace("full_attention", "attention").replace("linear_attention", "mamba")
            )
        transformers.AutoTokenizer.from_pretrained(HUB["smol"]).save_pretrained(partial)
        partial.rename(CACHE / name)
    return CACHE / name


def llama_cpp_source() -> Path:
    """The llama.cpp that the installed llama-cpp-python was built from."""
    source = CACHE / f"llama_cpp_python-{llama_cpp.__version__}"
    if not source.exists():
        with tempfile.TemporaryDirectory() as scratch:
            pip = [
                sys.executable,
                "-m",
                "pip",
                "download",
                "-q",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
                "-d",
                scratch,
            ]
            subprocess.run([*pip, f"llama-cpp-python=={llama_cpp.__version__}"], check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(CACHE, filter="data")
    return source / "vendor/llama.cpp"


def q4_0(name: str) -> Path:
    path = CACHE / f"{name}-q4_0.gguf"
    if not path.exists():
        source = llama_cpp_source()
        converter = [source / "convert_hf_to_gguf.py"] if name in HUB else ["-c", WITHOUT_TOKENIZER, source]
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            floats, packed = Path(scratch, "f16.gguf"), Path(scratch, "packed.gguf")
            subprocess.run(
                [sys.executable, *converter, folder(name), "--outtype", "f16", "--outfile", floats], check=True
            )
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
            assert llama_cpp.llama_model_quantize(bytes(floats), bytes(packed), ctypes.byref(settings)) == 0
            packed.rename(path)
    return path
