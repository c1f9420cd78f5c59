"""`smoothquant`: the int8 `.col` export of a Llama, llama2.pt beside smoothquant.ini."""

import ast
import configparser
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, read_whole
from refold.families.llama import LLAMA
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.table_layout import TableLayout
from refold.model.job import Job
from refold.model.mapping.config_map import ConfigMap
from refold.model.model import Model
from refold.model.rows import join, overlay
from refold.model.spelling import Spelling
from refold.spellings.dialects.dialect import Dialect
from refold.spellings.hf import hf_table
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import F32, I8
from refold.tensors.codecs.smoothquant import SMOOTHQUANT_INT8, SMOOTHQUANT_INT8_FOLDED
from refold.tensors.packed import Packed
from refold.tensors.tensor import Tensor, Tensors

_INI, _WEIGHTS = "smoothquant.ini", "llama2.pt"
_CODES, _SCALE, _SMOOTHER = ".weight.int8.col", ".scale_w_quant_orig.col", ".smoother"
_SCALARS_FOR_ACTIVATIONS = (".scale_x_orig_quant", ".scale_w_quant_orig")
_SMOOTHED = (".attention.dense", ".mlp.proj")
_MODEL_KEYS = {*LLAMA.defaults, "num_key_value_heads", "rope_parameters", "torch_dtype", "dtype"}
_MODEL_KEYS |= {"head_dim", "bos_token_id", "eos_token_id", "pad_token_id"}

_TABLE = overlay(
    hf_table(LLAMA),
    {
        "model.layers.{layer}.attention.query_key_value": join("q k v"),
        "model.layers.{layer}.attention.dense": "o",
        "model.layers.{layer}.post_layernorm": "mlp_norm",
        "model.layers.{layer}.mlp.fc": "gate",
        "model.layers.{layer}.mlp.gate": "up",
        "model.layers.{layer}.mlp.proj": "down",
    },
)


class SmoothQuant(TableLayout):
    writable = False

    def detect(self, source: Source) -> str | None:
        names = (source.file,) if source.file else (_INI, _WEIGHTS)
        found = next((n for n in names if n in (_INI, _WEIGHTS) and source.folder.has(n)), None)
        if found and not source.folder.has(_INI):
            found = next((name for name in _names(source) if name.endswith(_CODES)), None)
        return found and f"it has {found}"

    def open(self, source: Source, job: Job) -> Checkpoint:
        if (ranks := _read_ini(source).get("tensor_parallelism", 1)) != 1:
            raise RefoldError(
                f"{source.name}: exported with tensor_parallelism = {ranks}, so each rank "
                "overwrote the one before. Export it again with 1."
            )
        return replace(super().open(_weights_of(source), job), source=source)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        model = super().read(checkpoint, job)
        job.notes.add(
            "warning",
            "SmoothQuant moved a factor from the norms into q, k, v, gate and up. The result "
            "computes the original model up to int8 error, but those tensors differ from its own.",
        )
        floats = (key for key, tensor in model.tensors.items() if tensor.codec == F32)
        return replace(model, widened=frozenset(floats))

    def native_config(self, source: Source) -> Document | None:
        exported = {key: value for key, value in _read_ini(source).items() if key in _MODEL_KEYS}
        return exported or hf_folder.config_of(source)

    def unpacked(self, stored: Tensors, model: Model, source: Source, job: Job) -> Tensors:
        tensors = {n: t for n, t in stored.items() if not n.endswith(_SCALARS_FOR_ACTIVATIONS)}
        for base in [name.removesuffix(_CODES) for name in stored if name.endswith(_CODES)]:
            tensors[f"{base}.weight"] = _matrix(base, tensors)
        return tensors


def _weights_of(source: Source) -> Source:
    named = source.file if source.file != _INI else None
    return Source(source.folder, named or (_WEIGHTS if source.folder.has(_WEIGHTS) else None))


def _names(source: Source) -> list[str]:
    return hf_folder.stored_names(_weights_of(source))


def _matrix(base: str, tensors: Tensors) -> Tensor:
    """Takes one matrix's codes, scale and smoother out of `tensors`."""
    codes = tensors.pop(base + _CODES)
    if codes.codec != I8 or len(codes.shape) < 2 or not codes.size:
        raise RefoldError(f"{base}{_CODES} should be an int8 matrix, and is {codes}.")
    inputs = codes.shape[0]
    outputs = codes.size // inputs

    def vector(suffix: str, shape: tuple[int, int]) -> Tensor:
        tensor = tensors.pop(base + suffix, None)
        if tensor is None or tensor.size != max(shape):
            raise RefoldError(f"{base}{suffix} is missing, or does not have {max(shape)} values.")
        return ops.reshape(tensor, shape)

    planes = {
        "codes": ops.transpose(ops.reshape(codes, (inputs, outputs))),
        "scale": vector(_SCALE, (outputs, 1)),
    }
    if not base.endswith(_SMOOTHED):
        return Packed((outputs, inputs), SMOOTHQUANT_INT8_FOLDED, planes)
    planes["smoother"] = vector(_SMOOTHER, (1, inputs))
    return Packed((outputs, inputs), SMOOTHQUANT_INT8, planes)


def _read_ini(source: Source) -> Document:
    """Return the ini file's values, which are written as Python prints them."""
    if not source.folder.has(_INI):
        return {}
    blob = source.folder.open(_INI)
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_whole(blob).decode("utf-8-sig"))
        return {key: _literal(text) for key, text in parser["llama"].items()}
    except (configparser.Error, KeyError, UnicodeError) as error:
        raise RefoldError(f"{blob.name}: not an ini file with a [llama] section.") from error


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text[:4096])
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text.removeprefix("torch.")


LAYOUT = SmoothQuant(
    Dialect(
        spelling=Spelling(name="smoothquant", rows=_TABLE),
        summary="the int8 .col export of a Llama",
        family="llama",
        reading=ConfigMap(carries_others=True),
    ),
    config_file=_INI,
    in_house=True,
)
