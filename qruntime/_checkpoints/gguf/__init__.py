"""GGUF files, in and out. docs/gguf.md describes both. Only the work on such a file imports this package.

| Module | Its one job |
|---|---|
| `container` | A file's header: metadata, and where each tensor lies |
| `blocks`, `bit_planes`, `codebooks` | The bits of each quantized type |
| `unpacking`, `packing` | From blocks to our canonical parts, and back |
| `architectures` | A file for each family of models: a table of its settings, and the places of its tensors |
| `family`, `settings`, `rope`, `places`, `latent` | What those tables are made of |
| `splitting`, `tokenizer`, `vocabulary` | A tokenizer from metadata, and metadata from a tokenizer |
| `special_tokens`, `templates`, `generation` | End tokens, chat templates and sampling defaults, both ways |
| `weights`, `entries`, `t5`, `diffusion` | A file's tensors as entries for the loader |
| `source` | The way in |
| `planning`, `export` | The way out |
"""

import importlib.util

if importlib.util.find_spec("gguf") is None:
    raise ImportError('GGUF files need the gguf package: in the qruntime checkout, run pip install ".[gguf]"')
