"""What an engine is given: a side's own files, or a copy of some of their layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import json_file
from refold.containers.gguf.file import (
    PART_NAME,
    Gguf,
    part_name,
)
from refold.containers.gguf.reader import find_gguf, open_gguf
from refold.containers.gguf.writer import write_file
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import find_weights, write_weights
from refold.layouts.common.reconcile import find_broken
from refold.layouts.gguf.reading import as_llama_cpp_runs
from refold.model.config import Config
from refold.model.facts import differences
from refold.model.layer_names import text_config
from refold.model.options import Layers
from refold.pipeline.layer_cuts import cut_config, cut_gguf, cut_tensors, numbered_layers
from refold.pipeline.layers import keep_layers
from refold.pipeline.reading import Opened
from refold.spellings.gguf.architectures import architecture_of, own_keys
from refold.storage.folder import Source
from refold.storage.local import LocalFile
from refold.tensors.notes import Notes
from refold.tensors.tensor import tiles
from refold.tokenizers.keys import TOKENS
from refold.tokenizers.side_files import has_tokenizer, is_tokenizer_file

LLAMA_CPP = "llama.cpp"
_ENGINES = {"hf": "transformers", "mlx": "mlx-lm", "gguf": LLAMA_CPP}
_CONFIG = "config.json"


@dataclass(frozen=True)
class Runnable:
    label: str
    engine: str
    opened: Opened
    config: Config  # as stored; a GGUF's keys lack the architecture's prefix
    gguf: Gguf | None

    @property
    def has_tokenizer(self) -> bool:
        names = self.opened.checkpoint.source.folder.names()
        return TOKENS in self.gguf.metadata if self.gguf else has_tokenizer(names)


def runnable(label: str, opened: Opened) -> Runnable:
    """Return a side with its engine, or refuse one that no engine here runs."""
    layout, source = opened.layout, opened.checkpoint.source
    if layout.kind != "model" or layout.name not in _ENGINES:
        raise RefoldError(
            f"--run: {label} is in the {layout.name} layout of {layout.kind}s, which has no engine "
            f"here. It runs models in {', '.join(_ENGINES)}."
        )
    engine = _ENGINES[layout.name]
    if engine == LLAMA_CPP:
        gguf = source.once(open_gguf)
        if TOKENS not in gguf.metadata:
            raise RefoldError(f"--run: {label} has no tokenizer, and llama.cpp needs one.")
        return Runnable(label, engine, opened, own_keys(gguf.metadata), gguf)
    config = opened.checkpoint.config
    if config is None:
        raise RefoldError(f"--run: {label} has no {_CONFIG}, and {engine} needs one.")
    if "model_file" in config:  # mlx-lm would import it without asking
        raise RefoldError(f"--run: {label} needs code of its own (model_file), which never runs.")
    return Runnable(label, engine, opened, text_config(config), None)


def engine_path(side: Runnable, kept: Layers | None, work: Path) -> Path:
    """Return what to open. A cut or remote side is written into `work` by its stored names."""
    source = side.opened.checkpoint.source
    if side.gguf:
        if not kept and (path := _local(source, find_gguf(source)[0])):
            return _first_part(path)
        gguf = _cut_for_llama_cpp(side.gguf, kept) if kept else side.gguf
        _write_copy([write_file("model.gguf", gguf)], work)
        return work / "model.gguf"
    blobs = {n: source.folder.open(n) for n in source.folder.names() if is_tokenizer_file(n)}
    usual = not source.file or find_weights(source) == find_weights(Source(source.folder))
    if not kept and usual and (path := _local(source, _CONFIG)):
        return path.parent
    tensors, config = side.opened.checkpoint.ranks[0], side.opened.checkpoint.config or {}
    if kept:
        config = cut_config(config, kept, numbered_layers(tensors))
        tensors = cut_tensors(tensors, kept)
    files = [plain_file(name, blob) for name, blob in blobs.items() if not name.endswith(".py")]
    _write_copy(
        [*write_weights("model.safetensors", tensors, None), json_file(_CONFIG, config), *files],
        work,
    )
    return work


def _cut_for_llama_cpp(gguf: Gguf, kept: Layers) -> Gguf:
    """Return a GGUF of the kept layers that llama.cpp runs as it runs them in the whole.

    It tells some facts from the number of layers, or from a layer's place.
    """
    cut, whole = cut_gguf(gguf, kept), as_llama_cpp_runs(gguf)
    if whole.family:
        meant, ran = keep_layers(whole, kept, Notes()), as_llama_cpp_runs(cut)
        if keys := [key for key, _, _ in differences(meant.maths, ran.maths if ran.family else {})]:
            raise RefoldError(
                f"--layers: llama.cpp would give these layers another {listed(keys, 3)} than they "
                "have in the whole model. Layers from 0 on keep their kinds."
            )
        architecture = architecture_of(ran)
        in_cut, in_whole = (find_broken(m, architecture.spelling.assumes) for m in (ran, whole))
        for name in in_cut.keys() - in_whole.keys():
            raise RefoldError(
                f"--layers: llama.cpp's {architecture.name} architecture {in_cut[name].text}. "
                "Keep more layers."
            )
    return cut


def _local(source: Source, name: str) -> Path | None:
    blob = source.folder.open(name)
    return Path(blob.file.path) if isinstance(blob.file, LocalFile) else None


def _first_part(path: Path) -> Path:
    match = PART_NAME.fullmatch(path.name)
    return path.with_name(part_name(match[1], 0, int(match[3]))) if match else path


def _write_copy(files: Iterable[OutputFile], folder: Path) -> None:
    try:
        write_files(files, folder)
    except OSError as error:
        raise RefoldError(
            f"--run: {folder} cannot be written ({error.strerror}). Set TMPDIR to another folder."
        ) from error


def write_files(files: Iterable[OutputFile], folder: Path) -> None:
    """Write files into a folder, in one thread and with no journal."""
    folder.mkdir(exist_ok=True)
    for file in files:
        with (folder / file.name).open("wb") as stream:
            stream.truncate(file.size)
            for segment in file.segments:
                tensor = segment.tensor
                stream.seek(segment.offset)
                for tile in tiles(tensor.rows, tensor.cols, 2**22):
                    values = np.ascontiguousarray(tensor.read(*tile, tensor.codec.value_type))
                    stream.write(values.view(np.uint8).data)
