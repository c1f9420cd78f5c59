"""From keywords, as users write them, to checked options."""

import os
from collections.abc import Iterable, Mapping

from refold.api.settings import Settings, parse_settings
from refold.basics.errors import RefoldError
from refold.basics.sizes import parse_limit, parse_size
from refold.basics.threads import default_threads
from refold.containers.selection import Selection, parse_renames
from refold.model.job import Options
from refold.storage.locate import Location
from refold.tensors.codec import BF16, F16, F32, float_named

Globs = str | Iterable[str] | None
Renames = Mapping[str, str] | Iterable[str] | None
Ranges = str | Iterable[int] | None
Locations = Location | Iterable[Location] | None


def make_options(
    *,
    from_: Location | None = None,
    to: Location | None = None,
    dtype: str | None = None,
    quant: str | None = None,
    precision: Location | None = None,
    imatrix: Location | None = None,
    fit: str | int | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    experts: str | None = None,
    lora: Locations = None,
    base: Location | None = None,
    set: Settings = None,  # noqa: A002
    container: str | None = None,
    max_shard_size: str | int | None = None,
    text_only: bool = False,
    layers: Ranges = None,
    mmproj: Location | None = None,
    entry: str | None = None,
    drop: Globs = None,
    rename: Renames = None,
) -> Options:
    float_type = None if dtype is None else float_named(dtype)
    if dtype is not None and float_type not in (BF16, F16, F32):
        raise RefoldError(f"--dtype {dtype}: choose bf16, f16 or f32.")
    if quant and fit is not None:
        raise RefoldError("--quant and --fit both choose the types. Give one of them.")
    return Options(
        from_=None if from_ is None else os.fspath(from_),
        to=None if to is None else os.fspath(to),
        dtype=float_type,
        quant=quant.lower() if quant else None,
        precision=precision,
        imatrix=imatrix,
        fit=None if fit is None else parse_limit(fit),
        tp=_positive("tp", tp),
        pp=_positive("pp", pp),
        ep=_positive("ep", ep),
        experts=_one_of("experts", experts, ("fused", "split")),
        lora=(lora,) if isinstance(lora, str | os.PathLike) else tuple(lora or ()),
        base=base,
        set=parse_settings(set),
        container=_one_of("container", container, ("safetensors", "torch", "torch_dist")),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        text_only=text_only,
        layers=layer_numbers(layers),
        mmproj=mmproj,
        selection=Selection(
            entry,
            (drop,) if isinstance(drop, str) else tuple(drop or ()),
            parse_renames(rename or ()),
        ),
    )


def layer_numbers(ranges: Ranges) -> tuple[int, ...] | None:
    if ranges is None:
        return None
    from refold.pipeline.layer_cuts import parse_layers

    return parse_layers(ranges)


def thread_count(threads: int | None) -> int:
    return default_threads() if threads is None else _positive("threads", threads)


def _positive(flag: str, value: int) -> int:
    if not isinstance(value, int) or not 0 < value <= 4096:
        raise RefoldError(f"--{flag} {value}: give a whole number from 1 to 4096.")
    return value


def _one_of(flag: str, value: str | None, choices: tuple[str, ...]) -> str | None:
    if value is not None and value.lower() not in choices:
        raise RefoldError(f"--{flag} {value}: choose {' or '.join(choices)}.")
    return value and value.lower()
