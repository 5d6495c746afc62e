"""What the server answers, through the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch

import qruntime as qr
from tests.server.servers import byte_tokenizer, serving

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"city": {"enum": ["Oslo", "Rome"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
TOKENIZER = byte_tokenizer()
LETTERS = {str(token): 50 for token in TOKENIZER("abcdefghijklmnopqrstuvwxyz").input_ids}


def streamed(chunks, field="content"):
    return "".join(getattr(chunk.choices[0].delta, field, None) or "" for chunk in chunks if chunk.choices)


def test_the_answer_and_its_logprobs_are_the_models_own(served, folder):
    qr.optimize(model := qr.load(folder, dtype=torch.float32))
    prompt = TOKENIZER("u:Hello;a:").input_ids
    right = model.generate(torch.tensor([prompt]), max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    response = served.chat(logprobs=True, top_logprobs=3)
    [choice], usage = response.choices, response.usage
    assert (choice.finish_reason, usage.prompt_tokens, usage.completion_tokens) == ("length", 10, 12)
    found = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content])
    torch.testing.assert_close(found, torch.cat(right.logits).log_softmax(1).topk(3).values)
    assert [entry.logprob for entry in choice.logprobs.content] == found[:, 0].tolist()
    options = dict(model=served.name, max_tokens=12, temperature=0, logprobs=1)
    for same in served.client.completions.create(prompt=[prompt, "u:Hello;a:"], **options).choices:
        assert (same.text, same.logprobs.token_logprobs) == (choice.message.content, found[:, 0].tolist())


def test_a_stream_gives_the_same_with_its_usage_last(served):
    whole = served.chat("A stream", logprobs=True).choices[0]
    chunks = list(served.chat("A stream", logprobs=True, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant" and streamed(chunks) == whole.message.content
    assert [entry for chunk in chunks[1:-1] for entry in chunk.choices[0].logprobs.content] == whole.logprobs.content
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 2) + ["length"]
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == chunks[-1].usage.prompt_tokens - 1
    options = dict(model=served.name, prompt="é", echo=True, seed=1)
    pieces = [chunk.choices[0].text for chunk in served.client.completions.create(stream=True, **options)]
    assert "".join(pieces) == served.client.completions.create(**options).choices[0].text and pieces[0][0] == "é"


def test_answers_are_the_same_alone_and_under_load(served):
    def ask(index):
        return served.text("word " * (9 * index), temperature=index % 2, seed=index)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == list(map(ask, range(6)))
    first, second = (choice.message.content for choice in served.chat("word " * 9, temperature=1, seed=1, n=2).choices)
    assert first == ask(1) != second


def test_stop_strings_biases_and_penalties(served):
    whole = served.text(logit_bias=LETTERS, frequency_penalty=2, presence_penalty=2)
    assert whole.isalpha() and len(set(whole)) == 12 > len(set(served.text(logit_bias=LETTERS)))
    options = dict(logit_bias=LETTERS, frequency_penalty=2, presence_penalty=2, stop=["0", whole[4:7]])
    [choice] = served.chat(**options).choices
    assert (choice.message.content, choice.finish_reason) == (whole[:4], "stop")
    assert streamed(served.chat(stream=True, **options)) == whole[:4]


def test_reasoning_is_kept_apart(served, script):
    message = served.chat(**script("<think>\nHm.\n</think>\n\nYes.")).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    chunks = list(served.chat(stream=True, reasoning_effort="high", **script("Hm.</think>Yes.")))
    assert (streamed(chunks, "reasoning_content"), streamed(chunks)) == ("Hm.", "Yes.")


def test_tool_calls_go_out_and_come_back(served, script):
    [choice] = served.chat(tools=TOOLS, **script(CALL + "\n" + CALL)).choices
    first, second = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, first.function.name) == ("tool_calls", None, "weather")
    assert json.loads(first.function.arguments) == {"city": "Oslo"} and first.id != second.id
    chunks = list(served.chat(tools=TOOLS, stream=True, parallel_tool_calls=False, **script("So. " + CALL + CALL)))
    [call] = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (streamed(chunks), call.index, call.function.arguments) == ("So.", 0, first.function.arguments)
    assert served.text(**script(CALL)) == CALL
    messages = [choice.message, {"role": "tool", "tool_call_id": first.id, "content": [{"type": "text", "text": "9"}]}]
    prompt = "weather?time?a:" + "<tool_call>weatherOslo" * 2 + ";t:9;a:"
    assert served.chat(messages=messages, tools=TOOLS).usage.prompt_tokens == len(prompt)


def test_a_forced_call_follows_the_tools_schema(served):
    def call(choice, seed):
        [result] = served.chat(tools=TOOLS, tool_choice=choice, max_tokens=99, temperature=2, seed=seed).choices
        assert result.finish_reason == "tool_calls"
        return result.message.tool_calls[0].function.name, result.message.tool_calls[0].function.arguments

    weather = {("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}')}
    assert call("required", 0) in {*weather, ("time", "{}")} and call(TOOLS[1], 0) == ("time", "{}")
    assert call({"type": "function", "function": {"name": "weather"}}, 1) in weather


@pytest.mark.parametrize("effort", [openai.omit, "high"])
def test_an_answer_follows_its_schema(served, effort):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        name: str = pydantic.Field(max_length=4)
        age: int = pydantic.Field(ge=0, le=30)

    messages, options = [{"role": "user", "content": "A pet"}], dict(seed=0, n=2, reasoning_effort=effort)
    response = served.client.chat.completions.parse(
        model=served.name, messages=messages, response_format=Pet, **options
    )
    assert [type(choice.message.parsed) for choice in response.choices] == [Pet, Pet]
    assert served.text(response_format={"type": "json_object"}).startswith("{")


def test_models_health_and_metrics(served):
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve(served.name).id]
    assert served.send("/health")[0] == 200
    before = served.metric("generated_tokens_total")
    assert served.chat().usage.completion_tokens == served.metric("generated_tokens_total") - before
    assert 0 < served.metric("cache_bytes") < served.metric("cache_limit_bytes")


def test_a_calls_arguments_are_always_json(served, script):
    [call] = served.chat(tools=TOOLS, **script(CALL.replace("Oslo", "\\ud83d"))).choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "\\ud83d"}'
    for number in ("NaN", "1e999"):
        assert served.text(tools=TOOLS, **script(text := CALL.replace('"Oslo"', number))) == text


def test_offsets_count_a_character_that_takes_several_tokens(served, script):
    [choice] = served.client.completions.create(model=served.name, prompt="a", logprobs=0, **script("é→ab")).choices
    assert (choice.text, choice.logprobs.text_offset) == ("é→ab", [0, 0, 1, 1, 1, 2, 3])


def test_a_greedy_server_stays_so_until_a_request_gives_a_temperature(served, folder):
    with serving(folder, "--temperature", "0") as greedy:
        assert greedy.text(temperature=None, top_p=1, seed=0) == served.text() != greedy.text(temperature=2, seed=0)
