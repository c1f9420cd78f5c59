"""From a GGUF's keys to the files that transformers loads, each made only if it is used."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

from refold.containers.documents import Document
from refold.containers.gguf.values import Metadata, scalar
from refold.storage.blob import Blob, MemoryFile
from refold.tensors.notes import Notes
from refold.tokenizers import keys, pre_tokenizers, stages
from refold.tokenizers.from_gguf import ADDED, algorithm_of, kept_stages, read_gguf
from refold.tokenizers.hf_settings import EDGES
from refold.tokenizers.sentencepiece_file import write_sentencepiece
from refold.tokenizers.special_ids import config_ids, end_ids
from refold.tokenizers.tokenizer import Algorithm, Tokenizer, merges_by_rank

_BATCH_ITEMS = 4096


class _Deferred(Blob):
    """A blob whose bytes are made when its size or its contents are first asked for."""

    _make: Callable[[], bytes]

    def __init__(self, name: str, make: Callable[[], bytes]) -> None:
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "_make", make)

    def __getattr__(self, field: str) -> Any:
        if field not in ("file", "start", "size"):
            raise AttributeError(field)
        file = MemoryFile(self.name, self._make())
        Blob.__init__(self, file, 0, file.size, self.name)
        return getattr(self, field)


def tokenizer_files(metadata: Metadata, notes: Notes) -> dict[str, Blob]:
    """Return the files of a GGUF's tokenizer by name, or none if it is absent or unknown."""
    if keys.TOKENS not in metadata:
        return {}
    model, pre = scalar(metadata, keys.MODEL), scalar(metadata, keys.PRE)
    algorithm = algorithm_of(metadata)
    needs_cut = algorithm == Algorithm.BYTE_LEVEL
    if not algorithm or (needs_cut and not (kept_stages(metadata) or pre_tokenizers.find_cut(pre))):
        notes.add(
            "warning",
            f"refold does not know the GGUF's tokenizer ({model!s:.40}, with the "
            f"pre-tokenizer {pre!s:.40}), so only a GGUF can keep it. For "
            f"other layouts give --base{f', or --set {keys.PRE}=NAME' if needs_cut else ''}.",
        )
        return {}
    tokenizer = cache(lambda: read_gguf(metadata))
    makers = {
        "tokenizer.json": lambda: b"".join(_definition(tokenizer())),
        "tokenizer_config.json": lambda: _json(_settings(tokenizer()), 2) + b"\n",
        "generation_config.json": lambda: _json(_generation(metadata), 2) + b"\n",
    }
    if model == keys.SENTENCEPIECE:
        makers["tokenizer.model"] = lambda: write_sentencepiece(tokenizer())
    return {name: _Deferred(name, make) for name, make in makers.items()}


def _json(document: object, indent: int | None = None) -> bytes:
    return json.dumps(document, indent=indent, ensure_ascii=False).encode(errors="replace")


def _generation(metadata: Metadata) -> Document:
    ends = end_ids(metadata)
    sampling = {name: scalar(metadata, k) for name, k in keys.SAMPLING.items() if k in metadata}
    several = {"eos_token_id": ends} if len(ends) > 1 else {}
    return config_ids(metadata) | several | sampling | ({"do_sample": True} if sampling else {})


def _added_tokens(tokenizer: Tokenizer) -> dict[int, Document]:
    return {
        number: {
            "content": tokenizer.tokens[number],
            **{edge: edge in tokenizer.edges.get(number, ()) for edge in EDGES},
            # BERT finds a user's tokens in the text after it has lowered the case.
            "normalized": tokenizer.lowercase and kind == keys.USER_DEFINED,
            "special": kind != keys.USER_DEFINED,
        }
        for number, kind in enumerate(tokenizer.types)
        if kind in ADDED
    }


def _definition(tokenizer: Tokenizer) -> Iterator[bytes]:
    """Yield tokenizer.json in parts, so that its long lists are never whole in memory as text."""
    tokens = tokenizer.tokens
    outline = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": n, **token} for n, token in _added_tokens(tokenizer).items()],
        **(tokenizer.stages or stages.usual_stages(tokenizer)),
        "post_processor": stages.usual_post_processor(tokenizer),
        "decoder": stages.usual_decoder(tokenizer),
        "model": _model_outline(tokenizer),
    }
    yield _json(outline).removesuffix(b"}}")
    if tokenizer.algorithm == Algorithm.UNIGRAM:
        yield from _member("vocab", list, zip(tokens, tokenizer.scores, strict=True))
    else:
        yield from _member("vocab", dict, zip(tokens, range(len(tokens)), strict=True))
    if tokenizer.algorithm in (Algorithm.BYTE_LEVEL, Algorithm.SENTENCEPIECE):
        yield from _member("merges", list, _merges(tokenizer))
    yield b"}}\n"


def _member(key: str, container: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[bytes]:
    """Yield one more member of a JSON object, whose value is a long list or dict."""
    brackets, remaining, comma = _json(container(())), iter(items), b""
    yield b", " + _json(key) + b": " + brackets[:1]
    while batch := container(islice(remaining, _BATCH_ITEMS)):
        yield comma + _json(batch)[1:-1]
        comma = b", "
    yield brackets[1:]


def _model_outline(tokenizer: Tokenizer) -> Document:
    unknown = tokenizer.ids.get("unk")
    name = None if unknown is None else tokenizer.tokens[unknown]
    if tokenizer.algorithm == Algorithm.UNIGRAM:
        return {"type": "Unigram", "unk_id": unknown, "byte_fallback": False}
    if tokenizer.algorithm == Algorithm.WORD_PIECE:
        return {
            "type": "WordPiece",
            "unk_token": name,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        }
    pieces, cut = (
        tokenizer.algorithm == Algorithm.SENTENCEPIECE,
        pre_tokenizers.find_cut(tokenizer.pre),
    )
    return {
        "type": "BPE",
        "unk_token": name if pieces else None,
        "fuse_unk": pieces,
        "byte_fallback": pieces,
        "ignore_merges": cut is not None and cut.whole_words,
    }


def _merges(tokenizer: Tokenizer) -> Iterable[Any]:
    if tokenizer.merges:
        return tokenizer.merges()
    normal = (number for number, kind in enumerate(tokenizer.types) if kind == keys.NORMAL)
    best_first = sorted(normal, key=lambda number: -tokenizer.scores[number])
    return merges_by_rank({tokenizer.tokens[n]: rank for rank, n in enumerate(best_first)})


def _settings(tokenizer: Tokenizer) -> Document:
    """Return tokenizer_config.json. A family's own class would rebuild tokenizer.json's steps."""
    named = {f"{kind}_token": tokenizer.tokens[number] for kind, number in tokenizer.ids.items()}
    words, templates = tokenizer.algorithm == Algorithm.WORD_PIECE, tokenizer.templates
    if (words or tokenizer.separates) and "bos_token" in named:
        named["cls_token"] = named["bos_token"]
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    chat = templates["default"] if list(templates) == ["default"] else listed
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * words, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "add_bos_token": bool(tokenizer.starts),
        "add_eos_token": bool(tokenizer.ends),
        **dict.fromkeys(("bos_token", "eos_token", "unk_token")),
        **named,
        **({"chat_template": chat} if templates else {}),
        "added_tokens_decoder": {str(n): token for n, token in _added_tokens(tokenizer).items()},
    }
