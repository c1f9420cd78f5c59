"""The ways of cutting text before BPE that llama.cpp knows, under its names for them."""

from typing import NamedTuple


def _characters(ranges: str) -> str:
    """Spell code points and ranges of them, given in hexadecimal, as the inside of a class."""
    return "".join("-".join(chr(int(end, 16)) for end in r.split("-")) for r in ranges.split())


def _run_of(ranges: str) -> str:
    return f"[{_characters(ranges)}]+"


CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
DIGIT, DIGITS, PUNCTUATION = r"\p{N}", r"\p{N}+", r"[\p{P}!-/:-@\[-`{-~]"
_ENDING, _THREE_DIGITS, _TRIPLE = f"(?i:{CONTRACTION})", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT_2 = rf"{CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"


def _by_words(
    digits: str, word: str = r"\p{L}+", symbols: str = rf"{_SYMBOLS}[\r\n]*", spaces: str = _SPACES
) -> str:
    return f"{_ENDING}|{_LEAD}{word}|{digits}|{symbols}|{spaces}"


def _cased_words(ending: str = "", but: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + but, r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + but
    return f"{_LEAD}{upper}]*{lower}]+{ending}|{_LEAD}{upper}]+{lower}]*{ending}"


def _by_case(digits: str, ending: str = "", but: str = "", tail: str = r"[\r\n/]*") -> str:
    return f"{_cased_words(ending, but)}|{digits}|{_SYMBOLS}{tail}|{_SPACES}"


_GPT_4O = _by_case(_THREE_DIGITS, f"{_ENDING}?")
_KIMI = r"[\p{Han}]+|" + _by_case(_THREE_DIGITS, f"{_ENDING}?", r"&&[^\p{Han}]", r"[\r\n]*")
_HALVED_SPACES = "|".join(rf"\s{{{2**power}}}(?!\S)" for power in range(9, 1, -1))
_JAIS_SPACES = rf"\s*[\r\n]+|{_HALVED_SPACES}|\s{{1,2}}(?!\S)|\s{{1}}"
_PHRASE = r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"
_CLAUSE_ENDS = _characters("2E 2C 21 3F 2026 3002 FF0C 3001 964 6D4 60C")
_BLOOM, _BLOOM_NESTED = rf" ?[^(\s|{_CLAUSE_ENDS})]+", rf" ?[^(\s|[{_CLAUSE_ENDS}])]+"
_HAN_AND_KANA = _run_of("4E00-9FA5 3040-309F 30A0-30FF")
_DEEPSEEK_V3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
_DEEPSEEK_SCRIPTS = _run_of("4E00-9FA5 800-4E00 AC00-D7FF")
_CASED_LETTERS = _run_of(
    """
    41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386
    388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA
    1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57
    1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB
    1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D
    212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3
    A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A
    FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF
    1E900-1E943
    """
)
_DEEPSEEK_LLM = (
    *(r"[\r\n]", rf"\s?{_CASED_LETTERS}"),
    r"\s?" + _run_of("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002"),
    *(r"\s+$", _DEEPSEEK_SCRIPTS),
)
_YOUTU_SCRIPTS = "|".join(
    (
        _run_of("AC00-D7A3 3131-318E"),
        _run_of("FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F"),
        _run_of("3105-312F"),
        _HAN_AND_KANA,
    )
)
_ASIAN_SCRIPTS = _run_of(
    """
    4E00-9FFF 3400-4DBF 8C48-FAFF 3040-309F 30A0-30FF FF65-FF9F 2F00-2FDF E40-E7F E80-EFF
    1780-17FF 1000-109F AA60-AA7F A9E0-A9FF AC00-D7AF 1100-11FF
    """
)
_AFMOE = (  # the first three group digits in threes from the right
    r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}",
    *(r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)", r"\A\p{Nd}{3}|\G\p{Nd}{3}", _ASIAN_SCRIPTS, _DEEPSEEK_V3),
)
_CHAMELEON = ("<sentinel:[0-9]+>", "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z", r"([\t\n]|    |  )")


class Cut(NamedTuple):
    names: str  # llama.cpp's, the usual one first
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    variant: tuple[str, ...] | None = None  # other patterns that these names stand for
    whole_words: bool = False  # a piece that is a token skips the merges
    adds_bos: bool = False  # where the GGUF does not say
    composed: bool = False  # text is brought to NFC first, by transformers though not by llama.cpp
    bytes_early: bool = False  # the patterns after GPT-2's see bytes, not characters


CUTS = (
    Cut(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano",
        (_by_words(_THREE_DIGITS),),
        whole_words=True,
        adds_bos=True,
    ),
    Cut("smaug-bpe dbrx glm4 chatglm-bpe", (_by_words(_THREE_DIGITS),)),
    Cut(
        "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 bailingmoe bailingmoe2 llada-moe",
        (_by_words(DIGIT),),
        composed=True,
    ),
    Cut("stablelm2 hunyuan solar-open grok-2", (_by_words(DIGIT),)),
    # Qwen3.5's files have NFC, but the ids that llama.cpp records for this name are without it.
    Cut("qwen35", (_by_words(DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    Cut("seed-coder", (_by_words(DIGIT, symbols=r" ?[^\s\p{L}\p{N}\r\n]+"),), composed=True),
    Cut("exaone-moe", (_by_words(DIGIT, _PHRASE, rf"{_SYMBOLS}[\r\n/]?"),)),
    Cut("jais-2", (_by_words(_THREE_DIGITS, spaces=_JAIS_SPACES),)),
    Cut("gpt-4o llama4 minimax-m2 kanana2", (_GPT_4O,)),
    Cut("tiny_aya", (r"\d{1,3}(?=(?:\d{3})*\b)", _GPT_4O)),
    # llama.cpp's build 9222 cuts `pixtral` as Llama 3. Later builds and the model itself do this.
    Cut("tekken pixtral", (_by_case(DIGIT),), whole_words=True, adds_bos=True),
    Cut("kimi-k2", (_KIMI,)),
    Cut("youtu", (_YOUTU_SCRIPTS, _by_case(DIGIT, f"{_ENDING}?")), whole_words=True),
    Cut("smollm command-r starcoder refact codeshell minerva-7b exaone", (DIGIT, GPT_2)),
    Cut(
        "gpt-2 phi-2 mpt olmo jais roberta-bpe modern-bert exaone4 granite-docling trillion "
        "gigachat mellum a.x-4.0 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        (GPT_2,),
    ),
    Cut("deepseek-v3 hunyuan-dense joyai-llm", (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    Cut("afmoe", _AFMOE, (DIGITS, *_AFMOE)),
    Cut("deepseek-llm", (*_DEEPSEEK_LLM, DIGITS), (*_DEEPSEEK_LLM, DIGIT)),
    Cut("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, DIGIT)),
    Cut(
        "falcon",
        (f"{PUNCTUATION}+", GPT_2, DIGITS, _TRIPLE),
        (f"{PUNCTUATION}+", GPT_2, _TRIPLE),
        bytes_early=True,
    ),
    Cut("bloom poro-chat gpt3-finnish", (_BLOOM,), (_BLOOM_NESTED,)),
    Cut("viking", (_BLOOM, DIGIT), (_BLOOM_NESTED, DIGIT)),
    Cut("chameleon", (*_CHAMELEON, DIGIT, PUNCTUATION, GPT_2), adds_bos=True),
    Cut("superbpe", (DIGITS, r"(?=(\d{3})+(?!\d))")),
    Cut("default", (r"[\p{P}\$\+<=>\^~\|]+", GPT_2, DIGITS, _TRIPLE)),
)
_FLINT = rf"{_cased_words(f'{_ENDING}?')}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
# Build 9222 does not know these names, so each is written only for the family that has it.
NEWER_CUTS = (
    Cut("flint", (_THREE_DIGITS, _HAN_AND_KANA, _FLINT)),
    Cut("hy_v4", (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)),
    Cut("inkling2", (_GPT_4O,), whole_words=True),
    Cut("mellum2", (DIGIT, GPT_2)),
)
# These merge characters, not bytes, over whole lines, with a mark in place of each space.
UNCUT = ("gemma4", "sarvam-moe")
