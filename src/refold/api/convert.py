"""`refold.convert`."""

from collections.abc import Iterable

from refold.api.keywords import (
    Globs,
    Locations,
    Ranges,
    Renames,
    make_options,
    thread_count,
)
from refold.api.settings import Settings
from refold.storage.locate import Location
from refold.write import convert as conversion
from refold.write.report import ConvertReport


def convert(
    src: Location,
    dst: Location,
    *,
    to: Location | None = None,
    from_: Location | None = None,
    dtype: str | None = None,
    quant: str | Iterable[str] | None = None,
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
    save_precision: Location | None = None,
    threads: int | None = None,
    ray: str | None = None,
    verify: bool = False,
    dry_run: bool = False,
    force: bool = False,
) -> ConvertReport:
    """Write the checkpoint `src` to `dst`. The keywords are the flags of `refold convert`.

    `set` is a mapping, or a list of `KEY=VALUE`. `quant` may be a list, with `{quant}` in `dst`.
    Raises RefoldError if the job cannot be done or `verify` finds a difference; `dst` is then
    as it was.
    """
    options = make_options(
        from_=from_,
        to=to,
        dtype=dtype,
        quant=quant if quant is None or isinstance(quant, str) else ",".join(quant),
        precision=precision,
        imatrix=imatrix,
        fit=fit,
        tp=tp,
        pp=pp,
        ep=ep,
        experts=experts,
        lora=lora,
        base=base,
        set=set,
        container=container,
        max_shard_size=max_shard_size,
        text_only=text_only,
        layers=layers,
        mmproj=mmproj,
        entry=entry,
        drop=drop,
        rename=rename,
    )
    run = conversion.Run(thread_count(threads), ray, verify, dry_run, force, save_precision)
    return conversion.convert(src, dst, options, run)
