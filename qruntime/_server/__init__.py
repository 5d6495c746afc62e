"""`qruntime serve`: OpenAI's HTTP API, on the engine.

| Module | Its one job |
|---|---|
| `server` | The socket, the HTTP thread, and a clean shutdown |
| `gate` | What every request passes first: the API key, the limits on bodies and the queue, and leaving clients |
| `app` | The routes |
| `protocol`, `errors` | The fields of each request, with their limits; errors in OpenAI's form |
| `prompting` | From a request to the answers that the engine is to write |
| `grammars`, `images` | JSON schemas and forced tool calls, by llguidance; images from data URLs |
| `worker` | Steps the engine, and wakes the requests that have news |
| `responses` | Answers as OpenAI's objects, whole or streamed |
| `embeddings` | An encoder's pooled outputs |
| `metrics` | What Prometheus is shown |
"""
