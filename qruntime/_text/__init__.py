"""From a user's text to token ids, and from a model's tokens back to text. Nothing here runs a model.

| Module | Its one job |
|---|---|
| `prompts` | A text or a conversation as token ids |
| `templates`, `template_worker` | Rendering a chat template within limits on time, memory and size |
| `endings` | The tokens and strings that end an answer |
| `detokenizer` | Tokens, one at a time, as whole characters |
| `response_formats` | How each family of models marks its reasoning and its tool calls |
| `reply` | An answer's tokens as its content, its reasoning and its tool calls |
"""
