"""A source with a weight, as `--lora` and `--average` take it: `LOCATION[:WEIGHT]`."""

import os
import re

from refold.basics.errors import RefoldError, TransientError
from refold.layouts.common import hf_folder
from refold.layouts.peft import config as peft_config
from refold.storage.folder import Source
from refold.storage.locate import Location, local_path, locate
from refold.storage.public_names import public_form

_WEIGHTED = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.ASCII | re.DOTALL)
_HOST = re.compile(r".*://[^/]*")  # a number after this is a port
_HEAVIEST = 1000


def locate_with_weight(
    location: Location, flag: str, *, headers_only: bool
) -> tuple[Source, float]:
    """Split `LOCATION:WEIGHT`, unless something exists under the whole name."""
    text = os.fspath(location)
    match = _WEIGHTED.fullmatch(text)
    if not match or _HOST.fullmatch(match[1]) or os.path.lexists(local_path(text)):
        return locate(location, headers_only=headers_only), 1.0
    if "://" in text and (whole := _locate_if_present(text)):
        return whole, 1.0
    if abs(weight := float(match[2])) > _HEAVIEST:
        remedy = f"give a weight between -{_HEAVIEST} and {_HEAVIEST}"
        raise RefoldError(f"{flag} {public_form(match[1])}: {remedy}.")
    return locate(match[1], headers_only=headers_only), weight


def _locate_if_present(url: str) -> Source | None:
    try:
        source = locate(url)
        configs = (peft_config.CONFIG, hf_folder.CONFIG)
        return source if source.file or any(map(source.folder.has, configs)) else None
    except TransientError:
        raise
    except RefoldError:
        return None
