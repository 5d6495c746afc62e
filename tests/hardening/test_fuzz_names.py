"""The parsers of formats, schemes and encoding tags either understand a text or raise ValueError."""

import contextlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qruntime import Format
from qruntime._model.schemes import parse_scheme
from qruntime.backend import Encoding

WORDS = ["int", "uint", "int4", "uint8", "fp8", "nf4", "nvfp4", "bool", "float8_e5m2", "w4a8", "W", "A", "Vllm"]
WORDS += ["g", "b", "x", "channel", "token", "tensor", "expert", "sym", "asym", "group", "block", "dynamic", "static"]
WORDS += ["0", "1", "8", "032", "128", "2147483648", *"----_.+:", "bfloat16", "rows", "canonical"]
WORDS += [" ", "\n", "\0", "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "\N{KELVIN SIGN}", "\ud800"]
VALID = ["int4-g128", "fp8-b128x64", "NF4", "w8a8-fp8", "W-fp8-block128-sym-A-fp8-channel-group128-sym-dynamic-Vllm"]
VALID += ["uint4-g64:bfloat16:uint8::canonical"]


@st.composite
def near_misses(draw):
    text = draw(st.sampled_from(VALID))
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(st.sampled_from(["", *WORDS])) + text[start + draw(st.integers(0, 3)) :]


texts = st.text(max_size=20) | st.lists(st.sampled_from(WORDS), max_size=8).map("".join) | near_misses()


@settings(max_examples=600)
@given(texts)
@example("int4-g" + "9" * 5000)
@example("w-int4-group" + "9" * 5000)
def test_a_text_is_understood_or_refused(text):
    with contextlib.suppress(ValueError):
        format = Format.parse(text)
        assert Format.parse(str(format)) == format == Format.parse(text.upper()) == parse_scheme(text).weights
    with contextlib.suppress(ValueError):
        scheme = parse_scheme(text)
        assert Format.parse(str(scheme.weights)) == scheme.weights
    with contextlib.suppress(ValueError):
        encoding = Encoding.from_tag(text)
        assert Encoding.from_tag(encoding.tag) == encoding


@pytest.mark.parametrize("parse", [Format.parse, parse_scheme])
@pytest.mark.parametrize("word", ["int4", "w-int8-sym", "-sym", "-vllm"])
def test_a_huge_text_gets_a_short_error(parse, word):
    with pytest.raises(ValueError) as caught:
        parse("w-int8" + word * 100_000 + "!")
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    "fields",
    [("fp8",), ("int4-g128",), ("int4", "group"), ("int4", "rows"), ("int4", "tensor", (1, 2)), (None,)]
    + [("int4", "group", block) for block in ([1, 32], (1, True), (1, 32.0), (2, 32), (1, 0), (1, 2, 3), 32)],
    ids=str,
)
def test_a_format_cannot_be_built_wrong(fields):
    with pytest.raises((ValueError, TypeError)):
        Format(*fields)
