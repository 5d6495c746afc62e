"""The fields of each request, with their limits. A field that is not named here is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from qruntime._server.errors import ApiError

MAX_CHOICES = 128
MAX_JSON_VALUES = 1 << 20  # Each becomes a Python object, so the body's size alone does not bound the memory.

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Count = Annotated[StrictInt, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopCount = Annotated[StrictInt, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=1000)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def _as_list(value: Any) -> Any:
    """One text, or one list of token ids, is short for a list of it."""
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


Texts = Annotated[Items[str | Items[StrictInt]], BeforeValidator(_as_list)]


class Part(BaseModel):
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[Literal["url", "detail"], str | None] | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class JsonSchema(BaseModel):
    value: Json = Field(alias="schema")


class OutputFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    IGNORED: ClassVar = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    """None of these changes an answer."""
    NEUTRAL: ClassVar = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
    """Fields that are lacking here, each with the value at which it has no effect."""

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if sum(map(body.count, b",[{")) > MAX_JSON_VALUES:
            raise ApiError(f"the body has over {MAX_JSON_VALUES:,} commas and brackets", 413, code="request_too_large")
        try:
            values = pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise ApiError("the body must be a JSON object")
        values = {name: value for name, value in values.items() if value is not None and name not in cls.IGNORED}
        for name, value in values.items():
            if name not in cls.model_fields and value != cls.NEUTRAL.get(name):
                raise ApiError(f"the field {name} is not supported", param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            path = ".".join(str(step) for step in deepest["loc"] if "[" not in str(step))  # Without unions' types.
            raise ApiError(f"{path}: {deepest['msg']}", param=path) from None


class GenerationBody(Body):
    max_tokens: Count | None = None
    n: Annotated[Count, Field(le=MAX_CHOICES)] = 1
    stop: Annotated[list[Stop], BeforeValidator(_as_list), Field(max_length=32)] = []
    seed: StrictInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[StrictInt, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] = {}
    ignore_eos: bool = False
    response_format: OutputFormat = OutputFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def choices(self) -> int:
        return self.n


class CompletionBody(GenerationBody):
    prompt: Texts
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


class ChatBody(GenerationBody):
    messages: Annotated[Items[ChatMessage], Field(max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: Annotated[Json, Field(max_length=32)] = {}


class EmbeddingBody(Body):
    input: Annotated[Texts, Field(max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
