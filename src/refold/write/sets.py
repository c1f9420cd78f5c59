"""Which outputs a job asks for: one, or a set with one for each preset, precision map and size."""

import os
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import MMPROJ, PART_NAME
from refold.model.options import OF_THE_WORKER, Options, names_a_file
from refold.pipeline.registry import target_layouts
from refold.storage.locate import Location, local_path

PLACEHOLDER = "{quant}"
_OF_THE_LANGUAGE_MODEL = ("precision", "imatrix", "calibrate", "max_shard_size", *OF_THE_WORKER)


class Wanted(NamedTuple):
    destination: Location
    options: Options
    label: str = ""  # what took the place of `{quant}`
    own_map: str | None = None  # the precision map that is its item of `--quant`


def wanted_outputs(destination: Location, options: Options) -> list[Wanted]:
    """Return each output, in the order of `--quant` and then `--fit`."""
    template = os.fspath(destination)
    items = [_for_item(item, options) for item in (options.quant or "").split(",") if item]
    items += [
        Wanted("", replace(options, quant=None, fit=(size,)), size.text) for size in options.fit
    ]
    if len(items) > 1 and PLACEHOLDER not in template:
        raise RefoldError(_explain_missing_placeholder(options))
    if not items:
        if PLACEHOLDER not in template or os.path.lexists(local_path(template)):
            return [Wanted(destination, options)]
        items = [Wanted("", options, _name_unquantized(options))]
    elif len(items) == 1 and (PLACEHOLDER not in template or os.path.lexists(local_path(template))):
        return [items[0]._replace(destination=destination, label="")]
    target, *_ = target_layouts(options.to, os.path.basename(template)).values()
    named: dict[str, Wanted] = {}
    for item in items:
        label = target.quant_in_names(item.label) if item.label in target.quants else item.label
        if label.lower() in named:  # some filesystems ignore letter case
            raise RefoldError(f"Two outputs would be named {label}. Rename a precision map.")
        place = template.replace(PLACEHOLDER, label)
        named[label.lower()] = item._replace(destination=place, label=label)
    return list(named.values())


def shares_towers(destination: Location) -> bool:
    """Return whether the outputs would lie in one folder, where one mmproj serves them all."""
    folder, name = os.path.split(os.fspath(destination))
    return PLACEHOLDER in name and PLACEHOLDER not in folder


def wanted_towers(destination: Location, options: Options, kind: str) -> Wanted:
    """Return the mmproj of a set. It has this type, whatever the set's other outputs are."""
    template = os.fspath(destination)
    name = os.path.basename(template)
    place = template.removesuffix(name) + MMPROJ + name.replace(PLACEHOLDER, kind.upper())
    unused: dict[str, Any] = dict.fromkeys(_OF_THE_LANGUAGE_MODEL)
    return Wanted(
        place, replace(options, quant=kind, fit=(), context=None, **unused), MMPROJ + kind.upper()
    )


def _for_item(item: str, options: Options) -> Wanted:
    options = replace(options, fit=(), context=None)
    if not names_a_file(item):
        return Wanted("", replace(options, quant=item), item)
    if options.precision is not None:
        raise RefoldError(f"--quant {item} is a precision map, so --precision cannot apply to it.")
    return Wanted("", replace(options, quant=None, precision=item), _name_map(item), item)


def _name_map(location: Location) -> str:
    name = PurePosixPath(os.fspath(location).replace("\\", "/").partition("?")[0]).name
    return part[1] if (part := PART_NAME.fullmatch(name)) else PurePosixPath(name).stem


def _name_unquantized(options: Options) -> str:
    if options.precision is not None:
        return _name_map(options.precision)
    if options.dtype:
        return options.dtype.name.lower()
    raise RefoldError(f"DST has {PLACEHOLDER}, and nothing fills it in. Give --quant or --fit.")


def _explain_missing_placeholder(options: Options) -> str:
    remedy = f"DST needs {PLACEHOLDER} where its name goes, as in model-{PLACEHOLDER}.gguf"
    if options.quant and options.fit:
        return (
            "--quant and --fit both choose the types. Give one of them. "
            f"For an output from each, {remedy}."
        )
    if options.quant:
        return f"--quant {options.quant} writes one output for each type, so {remedy}."
    return f"--fit writes one output for each size, so {remedy}."
