"""From a GGUF's keys to the files that transformers loads, each made only if it is used."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from refold.containers.documents import Document
from refold.containers.gguf.keys import NAME, from_json
from refold.containers.gguf.values import Kind, Metadata, scalar
from refold.errors import RefoldError
from refold.job import Job
from refold.storage.blob import Blob, MemoryFile
from refold.tokenizers import keys, pre_tokenizers
from refold.tokenizers.sentencepiece_file import write_sentencepiece
from refold.tokenizers.special_ids import config_ids, end_ids, stored_ids
from refold.tokenizers.vocabulary import merges_by_rank, sentencepiece_pipeline

_ADDED = (keys.UNKNOWN, keys.CONTROL, keys.USER_DEFINED)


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


def tokenizer_files(metadata: Metadata, job: Job) -> dict[str, Blob]:
    if keys.TOKENS not in metadata:
        return {}
    tokenizer = _Tokenizer(metadata)
    if not tokenizer.pipeline:
        known = tokenizer.model == keys.BYTE_LEVEL
        job.notes.add(
            "warning",
            f"refold does not know the GGUF's tokenizer ({tokenizer.model!s:.40}, with the "
            f"pre-tokenizer {scalar(metadata, keys.PRE)!s:.40}), so only a GGUF can keep it. For "
            f"other layouts give --base{f', or --set {keys.PRE}=NAME' if known else ''}.",
        )
        return {}
    makers = {
        "tokenizer.json": lambda: _json(tokenizer.definition(), None),
        "tokenizer_config.json": lambda: _json(tokenizer.settings(), 2),
        "generation_config.json": lambda: _json(_generation(metadata), 2),
    }
    if tokenizer.model == keys.SENTENCEPIECE:
        makers["tokenizer.model"] = tokenizer.sentencepiece
    return {name: _Deferred(name, make) for name, make in makers.items()}


def _json(document: Document, indent: int | None) -> bytes:
    return (json.dumps(document, indent=indent, ensure_ascii=False) + "\n").encode(errors="replace")


def _generation(metadata: Metadata) -> Document:
    ends = end_ids(metadata)
    sampling = {name: scalar(metadata, k) for name, k in keys.SAMPLING.items() if k in metadata}
    several = {"eos_token_id": ends} if len(ends) > 1 else {}
    return config_ids(metadata) | several | sampling | ({"do_sample": True} if sampling else {})


class _Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata, self.model = metadata, scalar(metadata, keys.MODEL)
        self.pieces = self.model == keys.SENTENCEPIECE
        self.space_prefix = self.pieces and bool(scalar(metadata, keys.SPACE_PREFIX, True))
        self.pre = pre_tokenizers.named(scalar(metadata, keys.PRE))
        self.whole_words = self.pre is not None and self.pre.whole_words

    @cached_property
    def pipeline(self) -> Document:
        """The normalizer and the pre-tokenizer; empty if they are unknown."""
        if self.model not in (keys.SENTENCEPIECE, keys.BYTE_LEVEL):
            return {}
        if kept := from_json(self.metadata, keys.PIPELINE):
            return {stage: kept.get(stage) for stage in ("normalizer", "pre_tokenizer")}
        if self.pieces:
            return sentencepiece_pipeline(self.space_prefix)
        return pre_tokenizers.pipeline(self.pre) if self.pre else {}

    @cached_property
    def _columns(self) -> tuple[list[str], list[int], list[float]]:
        """Texts, types and scores, without the padding at their end."""
        tokens = keys.array(self.metadata, keys.TOKENS, Kind.STRING)
        types = keys.array(self.metadata, keys.TYPES, Kind.I32, Kind.U32)
        scores = keys.array(self.metadata, keys.SCORES, Kind.F32)
        types, scores = types or [keys.NORMAL] * len(tokens), scores or [0.0] * len(tokens)
        end = len(tokens)
        if min(len(types), len(scores)) < end:
            raise RefoldError("The GGUF is damaged: it has fewer types or scores than tokens.")
        while end and types[end - 1] == keys.UNUSED and tokens[end - 1].startswith("[PAD"):
            end -= 1
        types = [kind if keys.NORMAL <= kind <= keys.BYTE else keys.UNUSED for kind in types[:end]]
        return tokens[:end], types, scores[:end]

    @cached_property
    def ids(self) -> dict[str, int]:
        tokens, types, _ = self._columns
        usual = {"unk": 0, "bos": 1, "eos": 2} if self.pieces and len(tokens) > 2 else {}
        usual |= {"unk": types.index(keys.UNKNOWN)} if keys.UNKNOWN in types else {}
        return usual | stored_ids(self.metadata, len(tokens))

    @cached_property
    def added(self) -> dict[int, Document]:
        tokens, types, _ = self._columns
        name = str(scalar(self.metadata, NAME, "")).lower()
        strips = any(mark in name for mark in keys.STRIPPING_NAMES)
        return {
            number: {
                "content": tokens[number],
                "single_word": False,
                "lstrip": False,
                "rstrip": strips and tokens[number] not in keys.NOT_STRIPPING,
                "normalized": False,
                "special": kind != keys.USER_DEFINED,
            }
            for number, kind in enumerate(types)
            if kind in _ADDED
        }

    def _adds(self, kind: str) -> bool:
        key, usual = keys.ADD_EOS, False
        if kind == "bos":
            key, usual = keys.ADD_BOS, self.pieces or self.whole_words
        return kind in self.ids and bool(scalar(self.metadata, key, usual))

    def definition(self) -> Document:
        tokens = self._columns[0]
        return {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [{"id": number, **token} for number, token in self.added.items()],
            **self.pipeline,
            "post_processor": self._post_processor(),
            "decoder": self._decoder(),
            "model": {
                "type": "BPE",
                "unk_token": tokens[self.ids["unk"]] if self.pieces and "unk" in self.ids else None,
                "fuse_unk": self.pieces,
                "byte_fallback": self.pieces,
                "ignore_merges": self.whole_words,
                "vocab": dict(zip(tokens, range(len(tokens)), strict=True)),
                "merges": self._merges(),
            },
        }

    def _merges(self) -> list[Any]:
        if not self.pieces:
            return keys.array(self.metadata, keys.MERGES, Kind.STRING)
        tokens, types, scores = self._columns
        normal = (number for number, kind in enumerate(types) if kind == keys.NORMAL)
        best_first = sorted(normal, key=lambda number: -scores[number])
        return merges_by_rank({tokens[number]: rank for rank, number in enumerate(best_first)})

    def _decoder(self) -> Document:
        if not self.pieces:
            return pre_tokenizers.byte_level(cuts=True)
        steps: list[Document] = [
            {"type": "Replace", "pattern": {"String": keys.SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        return {"type": "Sequence", "decoders": [*steps, strip] if self.space_prefix else steps}

    def _post_processor(self) -> Document | None:
        tokens = self._columns[0]
        ends = {kind: self.ids[kind] for kind in ("bos", "eos") if self._adds(kind)}

        def framed(sequence: str, type_id: int) -> list[Document]:
            marks = {
                kind: [{"SpecialToken": {"id": tokens[number], "type_id": type_id}}]
                for kind, number in ends.items()
            }
            text = {"Sequence": {"id": sequence, "type_id": type_id}}
            return [*marks.get("bos", ()), text, *marks.get("eos", ())]

        template = {
            "type": "TemplateProcessing",
            "single": framed("A", 0),
            "pair": framed("A", 0) + framed("B", 1),
            "special_tokens": {
                tokens[n]: {"id": tokens[n], "ids": [n], "tokens": [tokens[n]]}
                for n in ends.values()
            },
        }
        return template if ends else None

    def settings(self) -> Document:
        """The generic class takes tokenizer.json as it is; a family's own would rebuild it."""
        tokens = self._columns[0]
        named = {f"{kind}_token": tokens[number] for kind, number in self.ids.items()}
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "add_bos_token": self._adds("bos"),
            "add_eos_token": self._adds("eos"),
            **dict.fromkeys(("bos_token", "eos_token", "unk_token")),
            **named,
            **self._templates(),
            "added_tokens_decoder": {str(number): token for number, token in self.added.items()},
        }

    def _templates(self) -> Document:
        others = [key for key in self.metadata if key.startswith(f"{keys.TEMPLATE}.")]
        templates = [
            {"name": key[len(keys.TEMPLATE) + 1 :] or "default", "template": text}
            for key in (keys.TEMPLATE, *others)
            if isinstance(text := scalar(self.metadata, key), str)
        ]
        if not templates:
            return {}
        return {"chat_template": templates if others else templates[0]["template"]}

    def sentencepiece(self) -> bytes:
        return write_sentencepiece(*self._columns, self.ids, self.space_prefix)
