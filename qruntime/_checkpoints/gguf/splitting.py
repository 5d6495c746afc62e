"""How byte-level vocabularies split text before they merge it. A file only names its way, in `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


# DeepSeek lists the letters that have a case, as Unicode had them once, but for Armenian's small ones and a few more.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7ff}"
    r"\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)
LINES = r"[^\n]+|\n+"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str, but: str = "", trailing: str = r"\r\n/") -> str:
    """`but` are letters that no word has."""
    upper, lower = (f"[{each}&&[^{but}]]" if but else each for each in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|{_SPACES}"


class Splitting(NamedTuple):
    names: str
    """llama.cpp's. We write the first."""
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    takes_whole_words: bool = False
    """Whether a piece that is a token needs no merges."""
    adds_first_token: bool = False
    """Unless the file says otherwise."""

    def pre_tokenizer(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


SPLITTINGS = (
    Splitting(
        "gpt-2 roberta-bpe modern-bert phi-2 olmo mpt jais trillion granite-docling gigachat a.x-4.0 mellum exaone4",
        (_GPT2,),
    ),
    Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (r"\p{N}", _GPT2)),
    Splitting("llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2", (_by_word(r"\p{N}{1,3}"),), True, True),
    Splitting("glm4 glm5", (_by_word(r"\p{N}{1,3}"),), True),
    Splitting("dbrx smaug-bpe chatglm-bpe", (_by_word(r"\p{N}{1,3}"),)),
    Splitting("qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open", (_by_word(r"\p{N}"),)),
    Splitting("qwen35", (_by_word(r"\p{N}", r"\p{L}\p{M}"),)),
    Splitting("laguna", (LINES, _by_word(r"\p{N}"))),
    Splitting("tekken pixtral", (_by_case("", r"\p{N}"),), True, True),
    Splitting("kimi-k2", (r"\p{Han}+|" + _by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}", r"\p{Han}", r"\r\n"),)),
    Splitting("granite-embed-multi-97m", (_by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),), True),
    Splitting(
        "deepseek-llm",
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            "[\u0800-\u9fa5\uac00-\ud7ff]+",
            r"\p{N}+",
        ),
    ),
    Splitting("gpt-4o llama4 kanana2 talkie minimax-m2", (_by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),)),
    Splitting("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
    Splitting(
        "deepseek-v3 hunyuan-dense",
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
    ),
    Splitting("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    Splitting("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)

# Any two of the above that differ in their patterns split this differently.
_PROBE = "Hi,  it's DON'T we'Ve camelCaseHTTP 1234567   8 3.5x\r\n\n\t é́ж 我想カな가 (a)+`b`-c;\n/d ~~!\n 🦙\u200d $9  "


def by_name(name: str) -> Splitting | None:
    return next((splitting for splitting in SPLITTINGS if name in splitting.names.split()), None)


def name_of(pre_tokenizer: Any, takes_whole_words: bool) -> str | None:
    """Tokenizers spell one rule in many ways, so it is told by what it does."""

    def pieces(splitter: Any) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(_PROBE)]

    alike = [each for each in SPLITTINGS if pre_tokenizer and pieces(each.pre_tokenizer()) == pieces(pre_tokenizer)]
    alike.sort(key=lambda each: each.takes_whole_words != takes_whole_words)
    return alike[0].names.split()[0] if alike else None
