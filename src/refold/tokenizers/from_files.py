"""From the tokenizer files beside a model to a GGUF's keys."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from refold.containers.documents import Document, read_json, read_whole
from refold.containers.gguf.keys import NAME, all_typed, as_json
from refold.containers.gguf.values import Kind, Metadata, Value
from refold.errors import RefoldError, listed
from refold.job import Job
from refold.model.model import Model
from refold.storage.blob import Blob
from refold.tokenizers import hf_files, keys, pre_tokenizers, rank_files
from refold.tokenizers.pre_tokenizers import steps_of
from refold.tokenizers.sentencepiece_file import read_sentencepiece
from refold.tokenizers.special_ids import ALL_ENDS, IDS, valid_ids
from refold.tokenizers.vocabulary import Vocabulary, sentencepiece_pipeline

# llama.cpp stops at, and hides, only control tokens; many releases forget to mark theirs special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_ADDED_SCORE, _GAP_SCORE = -1000.0, -10000.0
_DEFINITION = "tokenizer.json"
_EXTRA_TEMPLATES = "additional_chat_templates/"


@dataclass(frozen=True)
class _Files:
    blobs: Mapping[str, Blob]
    definition: Document  # tokenizer.json, perhaps without its model
    settings: Document  # tokenizer_config.json
    generation: Document


def tokenizer_metadata(model: Model, preferred_pre: str | None, job: Job) -> Metadata:
    blobs, size = model.files, model.facts["vocab_size"]
    if job.options.set.get(keys.MODEL) == keys.NONE:
        blobs = {}
    files = _Files(
        blobs,
        hf_files.read_steps(blobs[_DEFINITION]) if _DEFINITION in blobs else {},
        _document(blobs, "special_tokens_map.json") | _document(blobs, "tokenizer_config.json"),
        _document(blobs, "generation_config.json"),
    )
    try:
        vocabulary = _vocabulary(files, size, preferred_pre, job)
        if vocabulary is None:
            job.notes.add(
                "warning",
                "The GGUF has no tokenizer, so llama.cpp can give it ids but not text. "
                "To add one, give --base.",
            )
            return all_typed({keys.MODEL: keys.NONE}) | _special_ids({}, files, model)
        return _metadata(vocabulary, files, model, job)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise RefoldError(
            f"The tokenizer's files are damaged, or in a form that refold does not know "
            f"({type(error).__name__}: {error!s:.100}). {hf_files.WITHOUT}"
        ) from error


def _document(blobs: Mapping[str, Blob], name: str) -> Document:
    return read_json(blobs[name]) if name in blobs else {}


def _vocabulary(files: _Files, size: int, preferred: str | None, job: Job) -> Vocabulary | None:
    blobs, definition = files.blobs, files.definition
    binary = next((blobs[n] for n in sorted(blobs) if n.startswith("tokenizer.model")), None)
    tiktoken = binary is not None and rank_files.is_tiktoken(binary)
    if binary and not tiktoken and not hf_files.is_byte_level(definition):
        return read_sentencepiece(binary, job)
    if definition:
        return hf_files.read_definition(blobs[_DEFINITION], definition, size, preferred)
    if "tekken.json" in blobs:
        return rank_files.read_tekken(blobs["tekken.json"], size)
    if "vocab.json" in blobs and "merges.txt" in blobs:
        kind = files.settings.get("tokenizer_class")
        return hf_files.read_pair(blobs["vocab.json"], blobs["merges.txt"], size, kind)
    return rank_files.read_llama_3(binary) if binary else None


def _metadata(vocabulary: Vocabulary, files: _Files, model: Model, job: Job) -> Metadata:
    pre = job.options.set.get(keys.PRE) or vocabulary.pre
    if pre is None:
        known = listed((d.names.split()[0] for d in pre_tokenizers.DEFINITIONS), 20)
        raise RefoldError(
            "The tokenizer cuts text in a way that refold does not recognise, and llama.cpp needs "
            f"its name. Give it with --set {keys.PRE}=NAME. It is none of {known}."
        )
    size, pieces = model.facts["vocab_size"], vocabulary.model == keys.SENTENCEPIECE
    if not pieces:
        hf_files.require_room(len(vocabulary.tokens), size)
    tokens, types, scores = _completed(vocabulary, files, size, job)
    named = {kind: _text(files.settings.get(f"{kind}_token")) for kind in IDS}
    ids = {kind: tokens.index(text) for kind, text in named.items() if text and text in tokens}
    for number in ids.values():
        types[number] = keys.CONTROL if types[number] == keys.NORMAL else types[number]
    prefix = _space_prefix(vocabulary, files) if pieces else None
    metadata = all_typed({keys.MODEL: vocabulary.model, keys.PRE: pre})
    metadata[keys.TOKENS] = Value.array(Kind.STRING, tokens)
    metadata[keys.TYPES] = Value.array(Kind.I32, types)
    if pieces:
        metadata[keys.SCORES] = Value.array(Kind.F32, scores)
    else:
        metadata[keys.MERGES] = Value.array(Kind.STRING, vocabulary.merges)
    plain = {
        **_added_ends(vocabulary, files),
        keys.SPACE_PREFIX: prefix,
        keys.PIPELINE: as_json(_lost_pipeline(files.definition, pre, prefix, job)),
        **_templates(files),
    }
    if model.known_family.name in keys.STRIPPING_NAMES and not _strips_spaces(files, tokens):
        plain[NAME] = "phi"
    metadata |= _special_ids(ids, files, model, vocabulary.ids)
    return metadata | all_typed(plain) | _sampling(files.generation)


def _completed(
    vocabulary: Vocabulary, files: _Files, size: int, job: Job
) -> tuple[list[str], list[int], list[float]]:
    """With the added tokens, and one token for each row of the embedding."""
    tokens, types = (vocabulary.tokens + [None] * size)[:size], vocabulary.types + [0] * size
    scores = vocabulary.scores + [_GAP_SCORE] * size
    beyond = dict.fromkeys(vocabulary.tokens[size:])
    for number, text, special, binding in _added_tokens(files):
        if not 0 <= number < size:
            beyond[text] = None
        elif binding or types[number] not in (keys.CONTROL, keys.UNKNOWN):
            control = special or _LOOKS_SPECIAL.fullmatch(text)
            tokens[number], scores[number] = text, _ADDED_SCORE
            types[number] = keys.CONTROL if control else keys.USER_DEFINED
    if beyond:
        job.notes.add("warning", f"Left out tokens that the model has no row for: {listed(beyond)}")
    texts: list[str] = []
    for number, token in enumerate(tokens):
        if token is None:
            token, types[number] = f"[PAD{number}]", keys.UNUSED
        elif types[number] == keys.USER_DEFINED:  # llama.cpp looks for these in the raw text
            token = token.replace(keys.SPACE, " ")
        texts.append(token)
    if len(set(texts)) < size:
        raise ValueError("two tokens have the same text")
    return texts, types[:size], scores[:size]


def _added_tokens(files: _Files) -> Iterator[tuple[int, str, bool, bool]]:
    """(id, text, whether it is special, whether it overrides SentencePiece's own type)."""
    for text, number in _document(files.blobs, "added_tokens.json").items():
        yield number, text, False, False
    for token in files.definition.get("added_tokens") or ():
        yield token["id"], token["content"], token.get("special"), False
    for number, token in (files.settings.get("added_tokens_decoder") or {}).items():
        yield int(number), token["content"], token.get("special"), True


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _strips_spaces(files: _Files, tokens: list[str]) -> bool:
    added = files.definition.get("added_tokens") or ()
    listed_too = (files.settings.get("added_tokens_decoder") or {}).values()
    strips = any(token.get("rstrip") for token in (*added, *listed_too))
    return strips and {"</s>", *keys.NOT_STRIPPING} <= set(tokens)


def _space_prefix(vocabulary: Vocabulary, files: _Files) -> bool:
    if isinstance(stated := files.settings.get("add_prefix_space"), bool):
        return stated
    if str(files.settings.get("tokenizer_class")).startswith("GemmaTokenizer"):
        return False
    if files.definition:
        return hf_files.adds_space_prefix(files.definition)
    return bool(vocabulary.space_prefix)


def _added_ends(vocabulary: Vocabulary, files: _Files) -> Document:
    """Whether BOS and EOS go around a text. Always stated, since llama.cpp's defaults vary."""
    bos, eos = vocabulary.adds_bos and not files.definition, False
    for step in steps_of(files.definition.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            bos, eos = ("SpecialToken" in step["single"][end] for end in (0, -1))
    stated = (files.settings.get(key) for key in ("add_bos_token", "add_eos_token"))
    return {
        key: value if isinstance(value, bool) else found
        for key, value, found in zip((keys.ADD_BOS, keys.ADD_EOS), stated, (bos, eos), strict=True)
    }


def _lost_pipeline(definition: Document, pre: str, prefix: bool | None, job: Job) -> Document:
    """The stages that would not come back from the other keys."""
    stages = {stage: definition.get(stage) for stage in ("normalizer", "pre_tokenizer")}
    if not definition:
        return {}
    if prefix is not None:
        usual = sentencepiece_pipeline(prefix)
        consistent = prefix == hf_files.adds_space_prefix(definition)
        return stages if consistent and stages != usual else {}
    normalizers = [step["type"] for step in steps_of(stages["normalizer"])]
    if skipped := [name for name in normalizers if name != "NFC"]:
        job.notes.add("warning", f"llama.cpp will skip the tokenizer's {listed(skipped)} step.")
    known = pre_tokenizers.named(pre)
    same_cuts = known and known.patterns == pre_tokenizers.patterns_of(stages["pre_tokenizer"])
    if known and same_cuts and normalizers == (["NFC"] if known.composed else []):
        return {}
    return stages


def _special_ids(
    named: Mapping[str, int], files: _Files, model: Model, usual: Mapping[str, int] | None = None
) -> Metadata:
    """The tokenizer's own word comes first, then the config's, then the vocabulary's."""
    size, config = model.facts["vocab_size"], model.config
    ids = {}
    for kind, key in IDS.items():
        stated = config.get(f"{kind}_token_id")
        choices = (named.get(kind), stated, (usual or {}).get(kind))
        ids[key] = next((n for choice in choices for n in valid_ids(choice, size)), None)
    stops = (ids[IDS["eos"]], config.get("eos_token_id"), files.generation.get("eos_token_id"))
    ends = list(dict.fromkeys(number for stop in stops for number in valid_ids(stop, size)))
    return all_typed({**ids, ALL_ENDS: ends if len(ends) > 1 else None})


def _templates(files: _Files) -> Document:
    """Files of their own win over tokenizer_config.json, as they do in transformers."""
    stated = files.settings.get("chat_template")
    stated = stated or _document(files.blobs, "chat_template.json").get("chat_template") or []
    templates = {"default": stated} if isinstance(stated, str) else {}
    templates = templates or {entry["name"]: entry["template"] for entry in stated}
    for name, blob in files.blobs.items():
        if name == "chat_template.jinja":
            templates["default"] = read_whole(blob).decode()
        elif name.startswith(_EXTRA_TEMPLATES) and name.endswith(".jinja"):
            templates[name[len(_EXTRA_TEMPLATES) : -len(".jinja")]] = read_whole(blob).decode()
    default = templates.pop("default", None)
    others = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    return {
        keys.TEMPLATE: default,
        keys.TEMPLATE_NAMES: list(others) or None,
        **{f"{keys.TEMPLATE}.{name}": text for name, text in others.items()},
    }


def _sampling(generation: Document) -> Metadata:
    numbers = {key: generation.get(name) for name, key in keys.SAMPLING.items()}
    return {
        key: Value.of(Kind.I32, int(value)) if key.endswith("_k") else Value.of(Kind.F32, value)
        for key, value in numbers.items()
        if type(value) in (int, float) and value is not None and abs(value) < 2**31
    }
