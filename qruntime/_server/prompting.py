"""From a request to the answers that the engine is to write. What cannot be honoured raises ValueError."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from llguidance import LLMatcher

from qruntime._engine.sampling import Penalties, Processor
from qruntime._generation import Answer, Form, TextGenerator
from qruntime._server.grammars import GrammarCompiler, GrammarMask, call_grammar, json_grammar
from qruntime._server.images import decode_images
from qruntime._server.protocol import ChatBody, ChatMessage, CompletionBody, GenerationBody, Json, Part, Tool, ToolCall
from qruntime._text.prompts import choose_template, render_chat
from qruntime._text.response_formats import TOOL_CALLS
from qruntime._text.templates import TemplateError, TemplateLimitError

_COMPLETION_TOKENS = 16  # OpenAI's default.
_RESERVED_VARIABLES = {"messages", "conversations", "template", "tokenizer", "prompt"}


class Prompt(NamedTuple):
    tokens: list[int]
    media: dict[str, Any]


class Prompter:
    """Any thread may use it."""

    def __init__(self, generator: TextGenerator, system: str | None, load_processor: Callable[[], Any]) -> None:
        self.generator, self._system, self._grammars = generator, system, GrammarCompiler(generator)
        self._processor = functools.cache(load_processor)

    def completion(self, body: CompletionBody) -> list[Answer]:
        if body.echo and body.logprobs is not None:
            raise ValueError("echo cannot go with logprobs: those of the prompt are not computed")
        generator, matcher, answers = self.generator, self._compile(_output_grammar(body)), []
        most = body.max_tokens or (_COMPLETION_TOKENS if generator.max_new_tokens == sys.maxsize else None)
        for text in body.prompt:
            generator.check_characters(len(text))
            prompt = Prompt(generator.encode(text) if isinstance(text, str) else text, {})
            answers += self._answers(body, prompt, "text", matcher, max_new_tokens=most, top_logprobs=body.logprobs)
        return answers

    def chat(self, body: ChatBody) -> list[Answer]:
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        tools = [] if body.tool_choice == "none" else [_template_tool(tool) for tool in body.tools]
        template = choose_template(self.generator.tokenizer.chat_template, bool(tools))
        forced_call, output = _forced_call_grammar(body), _output_grammar(body)
        if tools and not forced_call:
            _check_free_tool_choice(body, template, output)
        if "tool_calls" not in template and any(message.tool_calls for message in body.messages):
            raise ValueError("the model's chat template has no place for the tool calls among the messages")
        matcher = self._compile(forced_call or output)
        variables = self._variables(body, template) | ({"tools": tools} if tools else {})
        prompt = self._chat_prompt(body.messages, variables, skips_reasoning=matcher is not None)
        answers = self._answers(
            body,
            prompt,
            "call" if forced_call else "text" if output else "chat",
            matcher,
            max_new_tokens=body.max_completion_tokens or body.max_tokens,
            top_logprobs=body.top_logprobs if body.logprobs else None,
            tools=tools or None,
        )
        for answer in answers if not body.parallel_tool_calls else ():
            answer.on_piece = lambda piece: piece.kind == TOOL_CALLS
        return answers

    def _compile(self, grammar: str | None) -> LLMatcher | None:
        return self._grammars.compile(grammar) if grammar else None

    def _variables(self, body: ChatBody, template: str) -> Json:
        variables = dict(body.chat_template_kwargs)
        arguments = inspect.signature(self.generator.tokenizer.apply_chat_template).parameters
        if reserved := sorted(variables.keys() & {*arguments, *_RESERVED_VARIABLES, "self"} - {"documents"}):
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(reserved)}")
        if (effort := body.reasoning_effort) is None:
            return variables
        if "enable_thinking" in template and (effort == "none" or "reasoning_effort" not in template):
            return {"enable_thinking": effort != "none"} | variables
        if "reasoning_effort" not in template:
            raise ValueError("the model's chat template has no setting for reasoning_effort")
        return {"reasoning_effort": effort} | variables

    def _chat_prompt(self, given: list[ChatMessage], variables: Json, skips_reasoning: bool) -> Prompt:
        generator = self.generator
        if self._system is not None and given[0].role not in ("system", "developer"):
            given = [ChatMessage(role="system", content=self._system), *given]
        messages = [_template_message(message, as_parts=False) for message in given]
        generator.check_characters(len(json.dumps([messages, variables], ensure_ascii=False)))
        if urls := [_image_url(part) for message in given for part in _parts(message) if part.type == "image_url"]:
            return self._image_prompt(given, urls, variables, skips_reasoning)
        try:
            tokens = generator.encode(messages, **variables)
        except TemplateLimitError:
            raise
        except TemplateError:
            if not self._reads_images:
                raise
            # Some vision models' templates take content only as a list of parts.
            tokens = generator.encode([_template_message(message, as_parts=True) for message in given], **variables)
        return Prompt(tokens + (generator.format.to_content(tokens) if skips_reasoning else []), {})

    @property
    def _reads_images(self) -> bool:
        return "pixel_values" in inspect.signature(self.generator.model.forward).parameters

    def _image_prompt(
        self, given: list[ChatMessage], urls: list[str], variables: Json, skips_reasoning: bool
    ) -> Prompt:
        if not self._reads_images:
            raise ValueError("this model reads no images")
        generator, tokenizer, images = self.generator, self.generator.tokenizer, decode_images(urls)
        text = render_chat(tokenizer, [_template_message(message, as_parts=True) for message in given], **variables)
        if skips_reasoning:
            text += tokenizer.decode(generator.format.to_content(generator.encode(text)))
        adds_first = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        inputs = dict(
            self._processor()(text=[text], images=[images], add_special_tokens=adds_first, return_tensors="pt")
        )
        inputs.pop("attention_mask", None)
        return Prompt(inputs.pop("input_ids")[0].tolist(), inputs)

    def _answers(
        self, body: GenerationBody, prompt: Prompt, form: Form, matcher: LLMatcher | None, **options: Any
    ) -> list[Answer]:
        generator, answers = self.generator, []
        generator.engine.check_prompt(prompt.tokens)
        if not all(0 <= token < generator.engine.vocabulary for token in body.logit_bias):
            raise ValueError(f"logit_bias takes token ids from 0 to {generator.engine.vocabulary - 1}")
        if matcher and body.ignore_eos:
            raise ValueError("ignore_eos cannot go with a schema")
        first_seed, length = generator.seed if body.seed is None else body.seed, len(prompt.tokens)
        for index in range(body.n):
            processors: list[Processor] = [GrammarMask(matcher, length)] if matcher else []
            if body.presence_penalty or body.frequency_penalty or body.logit_bias:
                processors.append(Penalties(length, body.presence_penalty, body.frequency_penalty, body.logit_bias))
            seed = None if first_seed is None else first_seed + (index << 32)
            own = {"seed": seed, "stops": body.stop, "processors": processors, **_settings(body), **options}
            answers.append(generator.answer(prompt.tokens, form, **own))
            answers[-1].request.media = prompt.media
        return answers


def _settings(body: GenerationBody) -> Json:
    """For the generation config. Any setting of the sampling turns it on."""
    settings = body.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
    settings |= {"do_sample": True} if settings else {}
    settings |= {"top_k": 0} if body.top_k == -1 else {}
    settings |= {"eos_token_id": None} if body.ignore_eos else {}
    return settings | body.model_dump(include={"repetition_penalty"}, exclude_none=True)


def _output_grammar(body: GenerationBody) -> str | None:
    kind, schema = body.response_format.type, body.response_format.json_schema
    if (kind == "json_schema") != (schema is not None):
        raise ValueError("response_format must have a json_schema if that is its type, and only then")
    return None if kind == "text" else json_grammar(schema.value if schema else {"type": "object"})


def _forced_call_grammar(body: ChatBody) -> str | None:
    if (choice := body.tool_choice) in ("auto", "none"):
        return None
    functions = [
        t.function for t in body.tools if not isinstance(choice, Tool) or t.function.name == choice.function.name
    ]
    if not functions:
        raise ValueError("tool_choice asks for a call of a tool that is not among the tools")
    return call_grammar(functions)


def _check_free_tool_choice(body: ChatBody, template: str, output_grammar: str | None) -> None:
    """The model then writes any call in its own syntax, which no grammar binds."""
    advice = 'set tool_choice to "required", or name a tool in it'
    if "tools" not in template:
        raise ValueError(f"the model's chat template has no place for tools, so it cannot choose to call one; {advice}")
    if any(tool.function.strict for tool in body.tools):
        raise ValueError(f"strict is enforced only for a call that is forced; leave it out, {advice}")
    if output_grammar:
        raise ValueError('response_format would rule out every call of the tools; set tool_choice to "none"')


def _template_tool(tool: Tool) -> Json:
    function = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = {"name": tool.function.name} | function | tool.function.model_dump(exclude={"strict"}, exclude_none=True)
    return {"type": "function", "function": function}


def _parts(message: ChatMessage) -> list[Part]:
    if message.content is None and message.role != "assistant":
        raise ValueError(f"a {message.role} message needs content")
    return message.content if isinstance(message.content, list) else [Part(type="text", text=message.content or "")]


def _image_url(part: Part) -> str:
    fields = part.image_url if isinstance(part.image_url, dict) else {"url": part.image_url}
    if fields.get("detail") == "low":
        raise ValueError('the detail "low" is not supported: the processor of the model sets the size of an image')
    return fields.get("url") or ""


def _text(part: Part) -> str:
    if (text := part.text if part.type == "text" else part.refusal) is None:
        raise ValueError(f"a part of the type {part.type} needs the field {part.type}")
    return text


def _template_message(message: ChatMessage, as_parts: bool) -> Json:
    """As transformers' chat templates take it."""
    result = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    result["role"] = "system" if message.role == "developer" else message.role
    parts = [
        {"type": "image"} if p.type == "image_url" else {"type": "text", "text": _text(p)} for p in _parts(message)
    ]
    result["content"] = parts if as_parts else "\n".join(part["text"] for part in parts if "text" in part)
    return result | ({"tool_calls": list(map(_template_call, message.tool_calls))} if message.tool_calls else {})


def _template_call(call: ToolCall) -> Json:
    result, arguments = call.model_dump(exclude_none=True), call.function.arguments
    try:
        result["function"]["arguments"] = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (RecursionError, ValueError):
        raise ValueError(f"the arguments of a call of {call.function.name} are not JSON") from None
    return result
