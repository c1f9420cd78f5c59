"""tokenizer.json, with its two long lists parsed a batch at a time.

Parsed whole, a file of 33 MB takes ten times that in memory.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, parse_json, read_whole
from refold.storage.blob import Blob

_BATCH_ITEMS = 2048
_TEXT = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_ITEM = rb"(?:%b(?:\s*:\s*\d+)?|\[\s*%b\s*,\s*(?:%b|[-+.\deE]+)\s*\])" % (_TEXT, _TEXT, _TEXT)
_BATCH = re.compile(rb"\s*(?:,\s*)?(%b(?:\s*,\s*%b){0,%d})" % (_ITEM, _ITEM, _BATCH_ITEMS - 1))
_LIST_START = re.compile(rb'"(vocab|merges)"\s*:\s*[\[{]')
_LIST_END = re.compile(rb"\s*[\]}]")


class TokenizerJson:
    def __init__(self, blob: Blob) -> None:
        self._name, self._data = blob.name, read_whole(blob)
        self._spans: dict[str, list[tuple[int, int]]] = {}
        outline, position = [], 0
        while start := _LIST_START.search(self._data, position):
            outline.append(self._data[position : start.end()])
            position = end = start.end()
            spans = []
            while batch := _BATCH.match(self._data, end):
                spans.append(batch.span(1))
                end = batch.end()
            if spans and _LIST_END.match(self._data, end):  # any other list stays in the outline
                self._spans[start[1].decode()], position = spans, end
        self.outline: Document = parse_json(b"".join([*outline, self._data[position:]]), blob)

    def batches(self, key: str) -> Iterator[Any]:
        """Yield the model's `vocab` or `merges` in parts, each a list or a dict as the whole is."""
        whole = self.outline["model"][key]
        form = b"{%b}" if isinstance(whole, dict) else b"[%b]"
        yield whole
        for start, end in self._spans.get(key, ()):
            yield self._parse_batch(form % self._data[start:end])

    def _parse_batch(self, batch: bytes) -> Any:
        try:
            return json.loads(batch)
        except ValueError as error:
            raise RefoldError(
                f"{self._name}: damaged, its vocabulary is not valid JSON."
            ) from error

    def merges(self) -> Iterator[str]:
        for batch in self.batches("merges"):
            yield from (merge if type(merge) is str else " ".join(merge) for merge in batch)

    @property
    def merge_count(self) -> int:
        """The number of merges, without parsing any but the last batch."""
        if not (spans := self._spans.get("merges")):
            return len(self.outline["model"]["merges"])
        last = self._parse_batch(b"[%b]" % self._data[slice(*spans[-1])])
        return (len(spans) - 1) * _BATCH_ITEMS + len(last)
