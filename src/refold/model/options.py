"""The options that shape a result. `convert` takes all of them, and other commands some."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.basics.options import Texts, option, switch
from refold.basics.sizes import SizeLimit, parse_limits, parse_size
from refold.containers.selection import Selection, parse_renames
from refold.model.settings import parse_settings
from refold.storage.locate import Location
from refold.tensors.codec import BF16, F16, F32, Scalar, float_named

Layers = tuple[int, ...]  # rising
READING, CHANGING, TYPES, WRITING = "Reading", "Changing the model", "Types", "Writing"
CALIBRATING = "Calibrating"
LEAST_TOKENS, _MOST_TOKENS = 256, 2**22
_RANGE = re.compile(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", re.ASCII)


def _parse_dtype(name: str) -> Scalar:
    if (dtype := float_named(name)) is None or dtype not in (BF16, F16, F32):
        raise RefoldError(f"--dtype {name}: choose bf16, f16 or f32.")
    return dtype


def names_a_file(item: str) -> bool:
    """Return whether an item of `--quant` is a precision map. No type's name has these marks."""
    return any(mark in item for mark in "./\\")


def _parse_quant(names: Texts | os.PathLike[str]) -> str:
    given = [names] if isinstance(names, str | os.PathLike) else names
    items = [item.strip() for text in given for item in os.fspath(text).split(",") if item.strip()]
    if not items:
        raise RefoldError("--quant has an empty value. Give one, or leave the flag out.")
    return ",".join(dict.fromkeys(item if names_a_file(item) else item.lower() for item in items))


def _parse_tokens(count: int) -> int:
    if not (isinstance(count, int) and LEAST_TOKENS <= count <= _MOST_TOKENS):
        raise RefoldError(
            f"--tokens {count}: give a whole number from {LEAST_TOKENS} to {_MOST_TOKENS}."
        )
    return count


def _parse_context(count: int) -> int:
    if not (isinstance(count, int) and count > 0):
        raise RefoldError(f"--context {count}: give a whole number of tokens, such as 8192.")
    return count


def _parse_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({name.strip() for text in names for name in text.split(",")}))


def parse_layers(ranges: str | Iterable[int]) -> Layers:
    """Return the layers of a text such as `0-3,10`, or of some numbers."""
    text = str(ranges) if isinstance(ranges, str | int) else ",".join(map(str, ranges))
    layers: set[int] = set()
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < limits.LAYERS:
            raise RefoldError(
                f"--layers {text:.60}: write numbers and rising ranges from 0, such as 0-3,10."
            )
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(layers))


@dataclass(frozen=True)
class Options:
    """Checked and parsed. Jobs with equal options write the same bytes."""

    from_: str | None = option(
        READING,
        "LAYOUT",
        "The source's layout, or a layout file. Detected if absent.",
        parse=os.fspath,
    )
    base: Location | None = option(
        READING, "MODEL", "Supplies what the source lacks: config, tokenizer, frozen tensors."
    )
    set: Mapping[str, Any] = option(
        READING, "KEY=VALUE", "Give a fact by its HF name. @FILE reads a file.", {}, parse_settings
    )
    entry: str | None = option(READING, "KEY", "Which of several state dicts to read: actor, ema.")
    drop: tuple[str, ...] = option(READING, "GLOB", "Leave out these stored tensors.", ())
    rename: tuple[tuple[str, str], ...] = option(
        READING, "OLD=NEW", "Replace a prefix of the stored names.", (), parse_renames
    )
    mmproj: Location | None = option(READING, "FILE", "The GGUF that holds a GGUF's other towers.")

    average: tuple[Location, ...] = option(
        CHANGING, "MODEL[:WEIGHT]", "Take the weighted mean of SRC (weight 1) and these.", ()
    )
    lora: tuple[Location, ...] = option(CHANGING, "ADAPTER[:WEIGHT]", "Merge an adapter.", ())
    layers: Layers | None = option(
        CHANGING, "RANGES", "Only these layers, renumbered, as in 0-3,10.", parse=parse_layers
    )
    text_only: bool = switch(CHANGING, "Keep only a multimodal model's language model.")
    accept: tuple[str, ...] = option(
        CHANGING,
        "NAME",
        "Write the result although it has this difference from the source.",
        (),
        _parse_names,
    )

    dtype: Scalar | None = option(
        TYPES, "bf16|f16|f32", "Decode quantized tensors and cast floats.", parse=_parse_dtype
    )
    quant: str | None = option(
        TYPES,
        "TYPE",
        "Quantize, by the target's own name: q4_k_m, mxfp4, fp8. "
        "Several, as a,b,c, need {quant} in DST, and may be precision maps.",
        parse=_parse_quant,
    )
    precision: Location | None = option(
        TYPES, "FILE", "A type for each tensor: a YAML map, another GGUF, or pattern=type lines."
    )
    fit: tuple[SizeLimit, ...] = option(
        TYPES,
        "SIZE",
        "Choose the best types for a size, such as 4GB or 4.5bpw. Several need {quant} in DST.",
        (),
        parse_limits,
    )
    context: int | None = option(
        TYPES,
        "N",
        "Make --fit's size that of the weights and the engine's cache for N tokens.",
        parse=_parse_context,
    )
    imatrix: Location | None = option(TYPES, "FILE", "Quantize with an importance matrix.")

    calibrate: Location | None = option(
        CALIBRATING, "TEXT", "Run the model on this text, and round with what that shows."
    )
    tokens: int | None = option(
        CALIBRATING,
        "N",
        "How many tokens of the text to use. By default up to 32768.",
        parse=_parse_tokens,
    )
    device: str | None = option(
        CALIBRATING, "cpu|cuda|mps", "By default the best that torch finds."
    )
    python: Location | None = option(CALIBRATING, "PYTHON", "A Python with transformers and torch.")

    to: str | None = option(
        WRITING,
        "LAYOUT",
        "The layout to write, or a layout file. By default from DST.",
        parse=os.fspath,
    )
    tp: int = option(WRITING, "N", "Tensor-parallel ranks to write.", 1)
    pp: int = option(WRITING, "N", "Pipeline stages to write.", 1)
    ep: int = option(WRITING, "N", "Expert-parallel ranks to write.", 1)
    experts: str | None = option(WRITING, "fused|split", "One tensor for all experts, or one each.")
    container: str | None = option(
        WRITING,
        "safetensors|torch|torch_dist",
        "torch writes .bin files for old readers; torch_dist starts a Megatron or FSDP run.",
    )
    max_shard_size: int | None = option(
        WRITING, "SIZE", "Such as 5GB (the default), 500MB or 2GiB.", parse=parse_size
    )

    def __post_init__(self) -> None:
        if self.context and not (self.fit and all(limit.size for limit in self.fit)):
            raise RefoldError(
                "--context applies only to --fit with a size of memory, such as 8GB. To change "
                "the model's context, give --set max_position_embeddings=N."
            )
        for keyword in OF_THE_WORKER if self.calibrate is None else ():
            if getattr(self, keyword) is not None:
                raise RefoldError(f"--{keyword} applies only to --calibrate.")

    @property
    def quantizes(self) -> bool:
        return bool(self.precision or self.fit or (self.quant and not float_named(self.quant)))

    @property
    def changes_weights(self) -> bool:
        return bool(self.lora or self.average)

    @property
    def selection(self) -> Selection:
        return Selection(self.entry, self.drop, self.rename)


# Those that say what a source is, and do not change it.
OF_THE_SOURCE = ("from_", "base", "set", "entry", "drop", "rename")
OF_THE_WORKER = ("tokens", "device", "python")  # those that say how transformers runs
