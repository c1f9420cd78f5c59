"""What a release says about its quantization, and one module's stored tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeGuard

from refold.basics.errors import RefoldError
from refold.catalog.wrappers import language_config
from refold.containers.documents import read_json
from refold.model.config import Config
from refold.storage.blob import Blob
from refold.storage.folder import Source
from refold.tensors.codec import FLOATS, Codec
from refold.tensors.tensor import Shape, Tensor, Tensors

KEY = "quantization_config"
GPTQ_FILE = "quantize_config.json"
# Files in which tools keep their settings, each with the method that it stands for.
_FILES = {
    GPTQ_FILE: "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
    "hf_quant_config.json": "modelopt",
}
_LARGEST_BLOCK = 2**31


class UnknownSchemeError(RefoldError):
    """A scheme or a variant that refold cannot decode. Its files can still be resharded."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"refold cannot decode {what}.\nIt can reshard such a release as it is, "
            "but not cast it, merge into it, compare its values or change its layout."
        )


@dataclass(frozen=True)
class Scheme:
    method: str
    settings: Config
    reads_values: bool

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """Return a setting, in lower case. One that is not `allowed` is refused by name."""
        value = self.settings.get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if not any(value == option and type(value) is type(option) for option in allowed):
            raise UnknownSchemeError(f"{self.method} with {key} = {value!r:.60}")
        return value


def is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 < value <= _LARGEST_BLOCK


def scheme_files(source: Source) -> dict[str, Blob]:
    return {name: source.folder.open(name) for name in _FILES if source.folder.has(name)}


def settings_in(config: Config) -> Config:
    stated = config.get(KEY) or language_config(config).get(KEY) or {}
    if not isinstance(stated, dict):
        raise RefoldError(f"config.json: {KEY} should hold keys with values, and does not.")
    return stated


def stated_scheme(config: Config, source: Source | None, reads_values: bool) -> Scheme | None:
    """Return the config's settings, over those of any settings file in `source`."""
    files = scheme_files(source) if source else {}
    stated = settings_in(config)
    if not stated and not files:
        return None
    settings: Config = {}
    for name, blob in files.items():
        document = read_json(blob)
        inner = document.get("quantization")  # where ModelOpt keeps them
        settings |= {"quant_method": _FILES[name]} | (inner if type(inner) is dict else document)
    settings |= stated
    early_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = settings.get("quant_method") or settings.get("quant_library")
    method = method or ("bitsandbytes" if early_bitsandbytes else "")
    return Scheme(str(method).lower(), settings, reads_values)


@dataclass(slots=True)
class Module:
    """The tensors whose names start with `prefix`. A reader takes those that it understands."""

    prefix: str
    parts: Tensors

    def take(self, leaf: str, types: Collection[Codec], shape: Shape | None = None) -> Tensor:
        if leaf not in self.parts:
            raise RefoldError(
                f"{self.prefix}{leaf} is missing, and the quantized weight needs it. "
                "A shard may be missing."
            )
        tensor = self.parts.pop(leaf)
        if tensor.codec not in types:
            raise UnknownSchemeError(f"{self.prefix}{leaf} in the type {tensor.codec.name}")
        if not tensor.size or shape not in (None, tensor.shape):
            raise self.misfit(leaf, tensor, "some values" if shape is None else list(shape))
        return tensor

    def take_matrix(self, leaf: str, types: Collection[Codec], *, stacked: bool = False) -> Tensor:
        tensor = self.take(leaf, types)
        if len(tensor.shape) < 2 or (len(tensor.shape) > 2 and not stacked):
            raise UnknownSchemeError(f"{self.prefix}{leaf} in the shape {list(tensor.shape)}")
        return tensor

    def take_number(self, leaf: str) -> Tensor:
        tensor = self.take(leaf, FLOATS)
        if tensor.size != 1:
            raise self.misfit(leaf, tensor, [1])
        return tensor

    def misfit(self, leaf: str, tensor: Tensor, wanted: object) -> RefoldError:
        return RefoldError(
            f"{self.prefix}{leaf} has the shape {list(tensor.shape)}, but the weight and the "
            f"{KEY} call for {wanted}. Correct the config, or override it with --set."
        )


# Gives a module's quantized weights by the last part of their names.
Reader = Callable[[Module], Tensors]
