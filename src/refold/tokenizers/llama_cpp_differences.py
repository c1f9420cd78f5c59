"""Where llama.cpp's src/llama-vocab.cpp gives other ids than a tokenizer, whatever its keys say.

That is refused where plain English would get other ids, and a caveat where only rarer text would.
"""

import re

from refold.basics.errors import listed
from refold.containers.documents import Document
from refold.tensors.notes import Notes
from refold.tokenizers import keys, stages
from refold.tokenizers.hf_files import WITHOUT
from refold.tokenizers.side_files import TOKENIZER
from refold.tokenizers.tokenizer import Algorithm, Tokenizer

_SPARE_ENGLISH = ("NFD", "NFKC", "NFKD", "StripAccents", "Nmt", "Precompiled", "Strip")
_ENGLISH = re.compile(r"[A-Za-z0-9 ]*[!-/:-@]?[A-Za-z0-9 ]*")  # with one mark at most
_AT_THE_ENDS = r"\A +| +\z"  # how transformers 5 spells SentencePiece's trimming
_OF_SPACES = re.compile(r"(\\[rnt]|[\r\n\t\[\]+?|]|(\\s| )\{[2-9],\d*\})+")  # never of one space


def report_differences(tokenizer: Tokenizer, model: str, notes: Notes) -> None:
    """Report how the ids differ. `model` is the GGUF's name for the kind of tokenizer."""
    pieces, words = model == keys.SENTENCEPIECE, model == keys.WORD_PIECE
    starts, ends = tokenizer.starts, tokenizer.ends
    several = "puts several tokens on one side of a text"
    unstarted = "does not start a text with a token"
    no_start, framed = model == keys.GEMMA_4 and not starts, len(starts) == len(ends) == 1
    # A chat prompt gets the same ids if its template writes the tokens at the start itself.
    in_chat = _template_writes(tokenizer, starts or [tokenizer.ids.get("bos", -1)]) and not ends[1:]
    spares_parts = tokenizer.space_prefix and not tokenizer.prefixes_every_part
    skipped = [step for step in stages.foreign_steps(tokenizer) if step["type"] != "NFC"]
    grave = [step["type"] for step in skipped if _changes_english(step)]
    mild = [step["type"] for step in skipped if not _changes_english(step)]
    always = {
        "is not a BPE model": pieces and tokenizer.algorithm == Algorithm.UNIGRAM,
        "does not put one token on each side of a text": words and not framed,
        several: (starts[1:] or ends[1:]) and not in_chat,
        unstarted: no_start and not in_chat,
        f"has a {listed(grave)} step, which llama.cpp will skip": grave,
    }
    rarely = {
        "normalizes text": pieces and (tokenizer.character_map or tokenizer.trims_spaces),
        "has no byte tokens": pieces and keys.BYTE not in tokenizer.types,
        "does not add a space after each special token": pieces and spares_parts,
        f"{several} outside a chat": starts[1:] and in_chat,
        f"{unstarted} outside a chat": no_start and in_chat,
        f"has a {listed(mild)} step, which llama.cpp will skip": mild,
    }
    if ways := " and ".join(way for way, holds in always.items() if holds):
        text = f"llama.cpp would give ordinary text other ids: the tokenizer {ways}."
        notes.refuse(TOKENIZER, f"{text} {WITHOUT}")
    if ways := " and ".join(way for way, holds in rarely.items() if holds):
        text = f"llama.cpp will tokenize some text differently: the tokenizer {ways}."
        notes.caveat(TOKENIZER, text)
    if words and not (tokenizer.lowercase and tokenizer.strips_accents):
        text = "The tokenizer keeps capitals or accents, so the file needs a llama.cpp that reads"
        notes.caveat(TOKENIZER, f"{text} {keys.LOWERCASE}. Build 9222 always removes them.")


def _template_writes(tokenizer: Tokenizer, ids: list[int]) -> bool:
    template, start = tokenizer.templates.get("default", ""), tokenizer.ids.get("bos")
    return all(
        number >= 0
        and (tokenizer.tokens[number] in template or (number == start and "bos_token" in template))
        for number in ids
    )


def _changes_english(step: Document) -> bool:
    """Return whether a step may change English prose. A checkpoint's expression is never run."""
    if step["type"] != "Replace":
        return step["type"] not in _SPARE_ENGLISH
    if (text := step["pattern"].get("String")) is not None:
        return bool(_ENGLISH.fullmatch(text[:200])) and "  " not in text
    pattern = step["pattern"]["Regex"]
    return pattern != _AT_THE_ENDS and not _OF_SPACES.fullmatch(pattern)
