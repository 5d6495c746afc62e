"""Each family's way to mark reasoning and tool calls, as its chat template writes them."""

import json

import pytest

from qruntime._text.detokenizer import Vocabulary
from qruntime._text.reply import Reply
from qruntime._text.response_formats import CONTENT, REASONING, TOOL_CALLS, ResponseFormat
from tests.server.servers import END, byte_tokenizer

ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TYPES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": TYPES}}}]
HARMONY = "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# By family: the markers in its template, and what it writes to think "Hm." and to call the tool.
FORMATS = {
    "hermes": ("<tool_call>", f"<think>\nHm.\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>"),
    "qwen3.5": (
        "<tool_call> <function=",
        "<think>Hm.</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": (
        "<tool_call> <arg_key>",
        "<think>Hm.</think><tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    "gemma4": (
        '<|tool_call> <tool_call|> <|channel> <channel|> <|"|>',
        '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    ),
    "granite3": ("<|tool_call|>", f"<think>Hm.</think><|tool_call|>[{CALL}]"),
    "lfm2": (
        "<|tool_call_start|> <|tool_call_end|>",
        '<think>Hm.</think><|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>',
    ),
    "mistral": ("[TOOL_CALLS] [ARGS] [THINK] [/THINK]", f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
    "older mistral": ("[TOOL_CALLS]", f"<think>Hm.</think>[TOOL_CALLS] [{CALL}]"),
    "gpt-oss": (
        HARMONY,
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    ),
}


def parsed(markers, answer, prompt="Hi", is_cut=False, stops=()):
    """The reasoning, the content and the calls."""
    tokenizer = byte_tokenizer(markers, [marker for marker in markers.split() if marker[-1] in ">]"])
    format = ResponseFormat(tokenizer, vocabulary := Vocabulary(tokenizer))
    reply = Reply(vocabulary, {END}, stops, format.parser(tokenizer(prompt).input_ids, TOOLS), format.markers(True))
    tokens = tokenizer(answer).input_ids + [END] * (not is_cut)
    pieces = [piece for pieces in (*map(reply.feed, tokens), reply.finish()) for piece in pieces]
    texts = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in (REASONING, CONTENT))
    return *texts, [(piece.name, json.loads(piece.text)) for piece in pieces if piece.kind == TOOL_CALLS]


@pytest.mark.parametrize("family", FORMATS)
def test_reasoning_and_a_call(family):
    assert parsed(*FORMATS[family]) == ("Hm.", "", [("weather", json.loads(ARGUMENTS))])


def test_llama_3_calls_with_bare_json():
    call = CALL.replace("arguments", "parameters")
    assert parsed("ipython", call) == ("", "", [("weather", json.loads(ARGUMENTS))])
    assert parsed("ipython", '{"name": "Ada"}') == ("", '{"name": "Ada"}', [])


def test_harmony_shows_no_channels_name():
    assert parsed(HARMONY, f"{ANALYSIS}<|channel|>final<|message|>Blue") == ("Hm.", "Blue", [])
    assert parsed(HARMONY, f"{ANALYSIS}<|channel|>fin", is_cut=True) == ("Hm.", "", [])


def test_the_template_may_open_the_reasoning_and_stop_strings_spare_it():
    assert parsed("x", "No. Yes.</think>\nYes. No.", "a:<think>\n", stops=["No"]) == ("No. Yes.", "Yes. ", [])
    assert parsed("x", "Yes.", "a:<think>\n\n</think>\n\n") == ("", "Yes.", [])
    assert parsed("x", " Write <think> tags <") == ("", " Write <think> tags <", [])


@pytest.mark.parametrize(("call", "is_cut"), [("{oops}</tool_call> more", False), (CALL[:20], True), ("3", False)])
def test_a_call_that_is_broken_or_cut_off_stays_text(call, is_cut):
    assert parsed("x", f"So <tool_call>{call}", is_cut=is_cut) == ("", f"So <tool_call>{call}", [])
