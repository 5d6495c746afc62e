"""The engine behind `generate`, `chat`, `serve` and `generate_batch`. It knows tokens, and no text.

| Module | Its one job |
|---|---|
| `engine` | Takes requests from any thread, and sends each to the scheduler or to `model.generate` |
| `request`, `sampling` | What is asked for, and how each token is chosen |
| `scheduler`, `sequence` | Continuous batching with chunked prefill, within a memory budget |
| `prefix_cache` | The KV pages and recurrent states of earlier requests |
| `runner`, `programs` | A ragged step of a model's program; finding that program |
| `drafting`, `step_costs` | How many drafted tokens pay off at each step |
| `ngrams`, `draft_models` | Where drafts come from: the text itself, a small model or an MTP head |
| `fallback` | Requests that need transformers' `generate` |
| `generate_batch` | transformers' method of that name, on this engine |
"""
