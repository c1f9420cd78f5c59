"""From the tokenizer files beside a model to a GGUF's keys."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.containers.gguf.keys import NAME, all_typed, as_json
from refold.containers.gguf.values import Kind, Metadata, Value
from refold.storage.blob import Blob
from refold.tensors.notes import Notes
from refold.tokenizers import cuts, keys, pre_tokenizers, stages
from refold.tokenizers.from_files import read_files, read_stops, refusing_damage
from refold.tokenizers.from_gguf import edges_by_name
from refold.tokenizers.hf_files import WITHOUT
from refold.tokenizers.hf_settings import document
from refold.tokenizers.llama_cpp_differences import report_differences
from refold.tokenizers.side_files import TOKENIZER, has_tokenizer
from refold.tokenizers.special_ids import ALL_ENDS, IDS, stop_keys, valid_ids
from refold.tokenizers.tokenizer import (
    ADDED_SCORE,
    GAP_SCORE,
    Algorithm,
    Tokenizer,
    gap,
    scores_by_merge,
)

_MODELS = {
    Algorithm.BYTE_LEVEL: keys.BYTE_LEVEL,
    Algorithm.SENTENCEPIECE: keys.SENTENCEPIECE,
    Algorithm.WORD_PIECE: keys.WORD_PIECE,
    Algorithm.UNIGRAM: keys.UNIGRAM,
}
# Special in Gemma 4's files, but llama.cpp's chat parser has to see them.
_GEMMA_4_VISIBLE = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
_PHI_3 = re.compile(r"(phi)[- ]?3", re.IGNORECASE)


def tokenizer_metadata(
    files: Mapping[str, Blob],
    config: Document,
    rows: int,
    notes: Notes,
    settings: Mapping[str, Any],
    preferred_pre: str | None = None,
    name: str = "",
) -> Metadata:
    """Return the keys of the tokenizer in `files`, for an embedding of so many rows.

    `settings` are those of `--set`. `preferred_pre` is the family's name for its way of cutting
    text, and `name` is the GGUF's, from which llama.cpp guesses how tokens treat spaces.
    """
    if settings.get(keys.MODEL) == keys.NONE:
        if has_tokenizer(files):
            notes.edited(keys.MODEL)
        files = {}
    with refusing_damage():
        tokenizer = read_files(files, config, rows, notes, preferred_pre)
        if tokenizer is None:
            text = "The GGUF has no tokenizer, so llama.cpp can give it ids but not text."
            if has_tokenizer(files):
                notes.refuse(TOKENIZER, f"refold cannot read this kind of tokenizer. {WITHOUT}")
            else:
                notes.add("warning", f"{text} To add one, give --base.")
            return all_typed({keys.MODEL: keys.NONE} | _configured_ids(files, config, rows))
        if chosen := valid_ids(settings.get("eos_token_id"), rows):
            tokenizer.ids["eos"], tokenizer.stops = chosen[0], chosen
        if tokenizer.pre and settings.get(keys.PRE) not in (None, tokenizer.pre):
            notes.edited(keys.PRE)
        model = _choose_model(tokenizer, settings.get(keys.PRE), preferred_pre)
        report_differences(tokenizer, model, notes)
        name = _truthful_name(tokenizer, name)
        plain = {
            **_special_ids(tokenizer, notes),
            keys.ADD_BOS: len(tokenizer.starts) == 1,
            keys.ADD_EOS: len(tokenizer.ends) == 1,
            keys.ADD_SEP: tokenizer.separates,
            **_text_handling(tokenizer, model),
            keys.KEPT: as_json(_collect_lost_facts(tokenizer, name)),
            **_templates(tokenizer.templates),
            NAME: name or None,
        }
        sampling = _sampling_keys(document(files, "generation_config.json"))
        return _vocabulary(tokenizer, model) | all_typed(plain) | sampling


def _configured_ids(files: Mapping[str, Blob], config: Document, rows: int) -> Document:
    stated = {key: valid_ids(config.get(f"{kind}_token_id"), rows) for kind, key in IDS.items()}
    stops, _ = read_stops(files, config, None, rows)
    first = {key: numbers[0] for key, numbers in stated.items() if numbers}
    return first | {ALL_ENDS: stops if stops[1:] else None}


def _choose_model(tokenizer: Tokenizer, stated_pre: str | None, preferred_pre: str | None) -> str:
    """Return the value of `keys.MODEL`, and settle the name of the pre-tokenizer."""
    if tokenizer.algorithm == Algorithm.SENTENCEPIECE and tokenizer.merges:
        # Gemma 3 and 4 have one definition, so only the tokens of their chat formats differ.
        usual = keys.GEMMA_4 if "<turn|>" in tokenizer.tokens else preferred_pre
        if (pre := stated_pre or usual) in cuts.UNCUT and not tokenizer.space_prefix:
            tokenizer.pre = pre
            return keys.GEMMA_4 if pre == keys.GEMMA_4 else keys.BYTE_LEVEL
    tokenizer.pre = stated_pre or tokenizer.pre
    if tokenizer.pre is None:
        raise RefoldError(
            "The tokenizer cuts text in a way that refold does not recognise, and llama.cpp needs "
            f"its name. Give it with --set {keys.PRE}=NAME. It is none of "
            f"{listed((cut.names.split()[0] for cut in cuts.CUTS), len(cuts.CUTS))}."
        )
    if tokenizer.algorithm == Algorithm.UNIGRAM and keys.BYTE in tokenizer.types:
        return keys.SENTENCEPIECE  # llama.cpp's Unigram cannot fall back on bytes
    return _MODELS[tokenizer.algorithm]


def _vocabulary(tokenizer: Tokenizer, model: str) -> Metadata:
    types = tokenizer.types
    if model == keys.GEMMA_4:
        pairs = zip(tokenizer.tokens, types, strict=True)
        types = [keys.USER_DEFINED if token in _GEMMA_4_VISIBLE else kind for token, kind in pairs]
    spell = _as_word_piece if model == keys.WORD_PIECE else _as_raw_text
    tokens = list(map(spell, tokenizer.tokens, types))
    if len(set(tokens)) < len(tokens):
        raise ValueError("two tokens have the same text")
    metadata = all_typed({keys.MODEL: model, keys.PRE: tokenizer.pre})
    metadata[keys.TOKENS] = Value.array(Kind.STRING, tokens)
    metadata[keys.TYPES] = Value.array(Kind.I32, types)
    if model in (keys.SENTENCEPIECE, keys.UNIGRAM, keys.GEMMA_4):
        metadata[keys.SCORES] = Value.array(Kind.F32, _scores(tokenizer, model))
    if tokenizer.merges and model in (keys.BYTE_LEVEL, keys.GEMMA_4):
        metadata[keys.MERGES] = Value.array(Kind.STRING, tokenizer.merges())
    if tokenizer.character_map and model == keys.UNIGRAM:
        metadata[keys.CHARACTER_MAP] = Value.array(Kind.U8, tokenizer.character_map)
    return metadata


def resize_token_lists(metadata: Metadata, rows: int) -> Metadata:
    """Return the lists that have an item for each token, cut or padded to `rows`."""
    fillers = {keys.TOKENS: None, keys.TYPES: keys.UNUSED, keys.SCORES: GAP_SCORE}
    resized: Metadata = {}
    for key, filler in fillers.items():
        if key in metadata and (items := metadata[key].items):
            padding = (gap(n) if filler is None else filler for n in range(items[1], rows))
            resized[key] = Value.array(items[0], [*metadata[key].plain[:rows], *padding])
    return resized


def _scores(tokenizer: Tokenizer, model: str) -> list[float]:
    if model == keys.GEMMA_4:  # llama.cpp goes by its merges
        return [ADDED_SCORE] * len(tokenizer.tokens)
    if tokenizer.scores or not tokenizer.merges:
        return tokenizer.scores
    fixed = {keys.CONTROL: ADDED_SCORE, keys.USER_DEFINED: ADDED_SCORE, keys.UNUSED: GAP_SCORE}
    merged = scores_by_merge(tokenizer.tokens, tokenizer.merges())
    return list(map(fixed.get, tokenizer.types, merged))


def _as_raw_text(token: str, kind: int) -> str:
    """Spell a user's token with true spaces, since llama.cpp looks for it in the raw text."""
    return token.replace(keys.SPACE, " ") if kind == keys.USER_DEFINED else token


def _as_word_piece(token: str, kind: int) -> str:
    """Mark the start of a word, as llama.cpp does, in place of its continuation."""
    if kind != keys.NORMAL:
        return token
    return token[2:] if token.startswith("##") and token[2:] else keys.SPACE + token


def _framing_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the ids under the names that llama.cpp takes the tokens around a text from."""
    sides = {"bos": tokenizer.starts, "eos": tokenizer.ends}
    sides |= {"sep": tokenizer.ends} if tokenizer.algorithm == Algorithm.WORD_PIECE else {}
    return {kind: numbers[0] for kind, numbers in sides.items() if len(numbers) == 1}


def _special_ids(tokenizer: Tokenizer, notes: Notes) -> Document:
    ids, stops = tokenizer.ids | _framing_ids(tokenizer), tokenizer.stops
    further = [number for number in stops if number != ids.get("eos")]
    placed, unplaced = stop_keys(further, tokenizer.tokens)
    if unplaced:
        names = listed(tokenizer.tokens[number] for number in unplaced)
        remedy = "Choose fewer with --set eos_token_id=[...], and give it stop strings."
        notes.refuse("eos_token_id", f"llama.cpp has no key left to stop at {names}. {remedy}")
    named = {key: ids.get(kind) for kind, key in IDS.items()}
    return {**named, ALL_ENDS: stops if further else None, **placed}


def _text_handling(tokenizer: Tokenizer, model: str) -> Document:
    if model == keys.WORD_PIECE:
        return {keys.LOWERCASE: tokenizer.lowercase, keys.STRIP_ACCENTS: tokenizer.strips_accents}
    return {
        keys.SPACE_PREFIX: None if model == keys.BYTE_LEVEL else tokenizer.space_prefix,
        keys.TRIMS_SPACES: tokenizer.trims_spaces if model == keys.UNIGRAM else None,
    }


def _truthful_name(tokenizer: Tokenizer, name: str) -> str:
    """Return the name, respelled so that llama.cpp takes it for Phi-3's only if that is so."""
    if not _strips_like_phi_3(tokenizer):
        return _PHI_3.sub(r"\1 3", name)
    name = _PHI_3.sub(r"\1-3", name)
    return name if edges_by_name(tokenizer, name) else f"{name} (Phi-3)".lstrip()


def _strips_like_phi_3(tokenizer: Tokenizer) -> bool:
    added = edges_by_name(tokenizer, keys.STRIPPING_NAMES[0])
    strips = 2 * sum("rstrip" in tokenizer.edges.get(number, ()) for number in added) > len(added)
    return strips and all(token in tokenizer.tokens for token in ("</s>", *keys.NOT_STRIPPING))


def _collect_lost_facts(tokenizer: Tokenizer, name: str) -> Document:
    """Return what would not come back from the other keys."""
    framing = _framing_ids(tokenizer)
    kept: Document = {
        "ids": {kind: n for kind, n in tokenizer.ids.items() if framing.get(kind, n) != n},
        "starts": tokenizer.starts if tokenizer.starts[1:] else None,
        "ends": tokenizer.ends if tokenizer.ends[1:] else None,
    }
    kept = {key: value for key, value in kept.items() if value}
    if tokenizer.edges != edges_by_name(tokenizer, name):
        kept["edges"] = tokenizer.edges
    return kept | ({} if _stages_come_back(tokenizer) else tokenizer.stages)


def _stages_come_back(tokenizer: Tokenizer) -> bool:
    own, usual = tokenizer.stages, stages.usual_stages(tokenizer)
    if tokenizer.algorithm == Algorithm.BYTE_LEVEL:
        ours, theirs = (pre_tokenizers.patterns_of(s.get("pre_tokenizer")) for s in (own, usual))
        normalizers = stages.foreign_steps(replace(tokenizer, stages=usual))
        return bool(usual) and ours == theirs and stages.foreign_steps(tokenizer) == normalizers
    if tokenizer.algorithm == Algorithm.UNIGRAM:  # the same steps have older spellings
        kinds = [[step["type"] for step in stages.text_steps(s)] for s in (own, usual)]
        return kinds[0] == kinds[1]
    return own == usual


def _templates(templates: Mapping[str, str]) -> Document:
    others = {name: text for name, text in templates.items() if name != "default"}
    return {
        keys.TEMPLATE: templates.get("default"),
        keys.TEMPLATE_NAMES: list(others) or None,
        **{f"{keys.TEMPLATE}.{name}": text for name, text in others.items()},
    }


def _sampling_keys(generation: Document) -> Metadata:
    numbers = {key: generation.get(name) for name, key in keys.SAMPLING.items()}
    return {
        key: Value.of(Kind.I32, int(value)) if key.endswith("_k") else Value.of(Kind.F32, value)
        for key, value in numbers.items()
        if type(value) in (int, float) and value is not None and abs(value) < 2**31
    }
