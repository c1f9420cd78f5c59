"""What mlc-chat-config.json says about a tokenizer, from tokenizer.json where there is one."""

from collections.abc import Mapping
from typing import Any

from refold.containers.documents import Document, read_json
from refold.storage.blob import Blob
from refold.tokenizers.tokenizer_json import TokenizerJson

FILES = (
    *("tokenizer.model", "tokenizer.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "tokenizer_config.json"),
)


class Tokenizer:
    def __init__(self, files: Mapping[str, Blob]) -> None:
        self.files = [name for name in FILES if name in files]
        file = TokenizerJson(files["tokenizer.json"]) if "tokenizer.json" in files else None
        self._document = file.outline if file else {}
        self._ids = _ids(file) if file else {}
        if "added_tokens.json" in files:
            self._ids |= _whole_numbers(read_json(files["added_tokens.json"]))

    def id_of(self, token: str) -> int | None:
        return self._ids.get(token)

    @property
    def size(self) -> int | None:
        return max(self._ids.values()) + 1 if self._document and self._ids else None

    @property
    def adds_bos(self) -> bool:
        """A SentencePiece model alone is taken to, as Llama's does."""
        templates = (step.get("single") for step in self._steps("post_processor", "processors"))
        return not self._document or any(
            isinstance(pieces, list) and "SpecialToken" in next(iter(_objects(pieces)), {})
            for pieces in templates
        )

    @property
    def info(self) -> Document:
        decoders = self._steps("decoder", "decoders")
        byte_level = any(step.get("type") == "ByteLevel" for step in decoders)
        prepend = {"type": "Prepend", "prepend": "▁"}
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        return {
            "token_postproc_method": "byte_level" if byte_level else "byte_fallback",
            "prepend_space_in_encode": prepend in self._steps("normalizer", "normalizers"),
            "strip_space_in_decode": strip in decoders,
        }

    def _steps(self, stage: str, sequence: str) -> list[Document]:
        """Return the steps of a stage of the pipeline, which is one step or a sequence of them."""
        steps = _objects([self._document.get(stage)])
        return _objects(steps[0].get(sequence, steps)) if steps else []


def _ids(file: TokenizerJson) -> dict[str, int]:
    ids: Document = {}
    model, count = file.outline.get("model"), 0
    for batch in file.batches("vocab") if isinstance(model, dict) and "vocab" in model else ():
        if isinstance(batch, dict):
            ids |= batch
        elif isinstance(batch, list):  # a unigram model's [piece, score] pairs
            pairs = enumerate(batch, count)
            ids |= {str(pair[0]): n for n, pair in pairs if isinstance(pair, list) and pair}
            count += len(batch)
    added = _objects(file.outline.get("added_tokens"))
    return _whole_numbers(ids | {str(token.get("content")): token.get("id") for token in added})


def _whole_numbers(ids: Document) -> dict[str, int]:
    return {token: number for token, number in ids.items() if type(number) is int}


def _objects(items: Any) -> list[Document]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
