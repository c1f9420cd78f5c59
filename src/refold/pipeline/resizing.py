"""`--set vocab_size=N` and its like: padding or trimming every tensor that has an axis."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.lora.merge_config import with_text_facts
from refold.lora.vocabulary import resize_rows
from refold.model.facts import differences
from refold.model.job import Job
from refold.model.model import Model
from refold.model.parts.per_layer import PER_LAYER_VOCAB
from refold.model.roles import Key
from refold.model.text_facts import text_facts
from refold.model.traits import Trait, traits_by_name
from refold.pipeline.prompting import ID_ENDINGS
from refold.tensors import ops
from refold.tensors.codec import F32, FLOATS, BlockCodec
from refold.tensors.computed import Cast
from refold.tensors.leaves import InMemory
from refold.tensors.notes import Notes
from refold.tensors.packed import Packed, encode
from refold.tensors.tensor import Tensor, Tensors
from refold.tokenizers.keys import TOKENS
from refold.tokenizers.side_files import has_tokenizer, special_tokens

VOCABULARY = "vocab_size"


class Axis(NamedTuple):
    """An axis of which each step is a row that nothing but its number refers to."""

    name: str
    in_names: str  # finds its tables among tensors that have no role

    def tables_among(self, tensors: Mapping[str, Tensor]) -> Tensors:
        return {
            name: tensor
            for name, tensor in tensors.items()
            if tensor.shape
            and re.search(self.in_names, name)
            and Trait.OTHER_TOWER not in traits_by_name(name, tensor.shape)
        }


AXES = {  # by the fact that gives the size
    VOCABULARY: Axis(
        "vocab", r"^(?!.*(pos|type|per_layer)).*(embed|embd|\bwte\.|head\b|^output\.)"
    ),
    "type_vocab_size": Axis("token_type", r"token_type"),
    PER_LAYER_VOCAB: Axis("token", r"embed_tokens_per_layer"),
}


def resize_all(model: Model, sizes: Mapping[str, int], job: Job) -> Model:
    """Return the model with these sizes, by their keys in `AXES`."""
    for key, size in sizes.items():
        model = _resize(model, key, size, job.notes, reads_values=job.reads_values)
    return model


def _resize(model: Model, key: str, size: int, notes: Notes, *, reads_values: bool) -> Model:
    """Return the model with `size` as the fact `key`, and with tensors to match."""
    axis, old = AXES[key], text_facts(model).get(key)
    resized = with_text_facts(model, **{key: size})
    if type(old) is not int or old == size:
        return resized
    if key == VOCABULARY:
        refuse_cut_tokens(model, size, notes)
    _refuse_side_effects(model, resized, key, notes)
    notes.edited(key)

    @cache  # a tied head stays the same tensor
    def table(tensor: Tensor) -> Tensor:
        return _resize_table(tensor, size, reads_values)

    tensors = {k: table(t) for k, t in model.tensors.items() if _has_axis(model, k, axis)}
    named = axis.tables_among(model.extras)
    extras = {name: table(tensor) for name, tensor in named.items() if tensor.shape[0] == old}
    step = f"{key} from {old:,} to {size:,}"
    for name in map(str, (*tensors, *extras)):
        if size < old:
            notes.add("lossy", f"Cut {step}, keeping the first rows", name)
        else:
            notes.add("info", f"Padded {step}, with the mean of the rows", name)
    return replace(resized, tensors=model.tensors | tensors, extras=model.extras | extras)


def _has_axis(model: Model, key: Key, axis: Axis) -> bool:
    return axis.name in dict(model.geometry[key].axes.outputs)


def _resize_table(tensor: Tensor, size: int, reads_values: bool) -> Tensor:
    """Return a table of `size` rows in the same type. A mean row's logit is never the highest."""
    codec, rows = tensor.codec, tensor.shape[0]
    if isinstance(tensor, Cast) and tensor.base.codec == F32:  # a copy stores it in F32 again
        wide = _resize_table(tensor.base, size, reads_values)
        return type(tensor)(wide, tensor.codec, tensor.name)
    if size < rows or codec in FLOATS:
        return resize_rows(tensor, size, reads_values)
    if codec.quantized:
        row = ops.take(resize_rows(tensor, rows + 1, reads_values), 0, range(rows, rows + 1))
        row = _encode_now(row, codec) if isinstance(codec, BlockCodec) else row
    else:  # whole numbers, such as a token's experts, have no mean
        row = ops.take(tensor, 0, range(1))
    return ops.concat([tensor, ops.take(row, 0, np.zeros(size - rows, np.int64))], 0)


def _encode_now(row: Tensor, codec: BlockCodec) -> Tensor:
    """Return a row in a block type, or in floats if refold cannot make that type."""
    with suppress(RefoldError):
        planes = encode(row, codec, "").planes()
        return Packed(row.shape, codec, {name: InMemory(p.array()) for name, p in planes.items()})
    return row


def _refuse_side_effects(model: Model, resized: Model, key: str, notes: Notes) -> None:
    """Refuse a size on which more depends than the rows of the tables."""
    if model.family:
        others = [fact for fact, *_ in differences(model.maths, resized.maths) if fact != key]
        cause = f"a {model.family.name} model works out {listed(others)} from it"
    else:
        old, tables = text_facts(model)[key], AXES[key].tables_among(model.extras)
        others = [name for name, table in tables.items() if table.shape[0] > old]
        if key == VOCABULARY:  # so large a size is no coincidence
            others += [n for n, t in model.extras.items() if n not in tables and old in t.shape]
        cause = f"in this unknown architecture, refold cannot tell how to resize {listed(others)}"
    if others:
        notes.refuse(key, f"--set {key}: {cause}, so the result may be another model.")


def refuse_cut_tokens(model: Model, size: int, notes: Notes) -> None:
    """Refuse a smaller vocabulary, unless it keeps every token of the tokenizer and the configs."""
    if size >= (rows := text_facts(model)[VOCABULARY]):
        return
    tokens, flag = _count_tokens(model), f"--set {VOCABULARY}={size}"
    if tokens > size:
        text = f"would cut tokens that the tokenizer has. It needs {tokens:,} rows"
        notes.refuse(VOCABULARY, f"{flag} {text}.")
    elif cut := [key for key, number in _named_ids(model) if size <= number < rows]:
        notes.refuse(VOCABULARY, f"{flag} would cut the token of {listed(dict.fromkeys(cut))}.")
    elif not tokens and has_tokenizer(model.files):
        text = "refold cannot read this tokenizer, to see that no token of it is cut"
        notes.refuse(VOCABULARY, f"{flag}: {text}.")


def _count_tokens(model: Model) -> int:
    from refold.tokenizers.from_files import token_count
    from refold.tokenizers.from_gguf import read_token_lists

    metadata = model.origin.metadata or {}
    stored = len(read_token_lists(metadata)[0]) if TOKENS in metadata else 0
    return max(stored, token_count(model.files))


def _named_ids(model: Model) -> Iterator[tuple[str, int]]:
    """Yield each token that a config names by its number."""
    outer = model.wrapper.config if model.wrapper else model.config
    for config in (text_facts(model), outer, special_tokens(model.files)):
        for key, ids in config.items():
            if key.endswith((*ID_ENDINGS, "_token_index")):
                every = ids if isinstance(ids, list) else [ids]
                yield from ((key, number) for number in every if type(number) is int)
