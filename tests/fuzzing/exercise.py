"""Reads a checkpoint in which one file is replaced. The only failure allowed is RefoldError."""

import contextlib
from pathlib import Path
from tempfile import TemporaryDirectory

import refold
from refold import RefoldError
from refold.calibrate.text import read_text
from refold.containers.imatrix import read_imatrix
from refold.model.job import Job
from refold.model.options import Options
from refold.pipeline.translation import translate
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source, entries_under
from refold.tensors.tensor import tiles
from tests.support.files import contents

FILLER = 0x3C  # every byte of the samples' weights, so that a mutator can pass them over

# Each sample, and the file in it that its parser reads.
PARSERS = {
    "safetensors": "model.safetensors",
    "pickle": "model.pt",
    "zip": "model.pt",
    "gguf": "model.gguf",
    "tar": "adapter.nemo",
    "gzip": "adapter.nemo",
    "distcp": ".metadata",
    "mlc": "tensor-cache.json",
    "zero2": "mp_rank_00_model_states.pt",
    "zero3": "zero_pp_rank_1_mp_rank_00_optim_states.pt",
    "dtensor": "model_world_size_2_rank_1.pt",
    "hf-shards": "shard-00002-model-00001-of-00001.safetensors",
    "lightning": "last.ckpt",
    "imatrix": "imatrix.gguf",
    "imatrix-dat": "imatrix.dat",
    "tokenizer-json": "tokenizer.json",
    "sentencepiece": "tokenizer.model",
    "gguf-tokenizer": "model.gguf",
    "card": "README.md",
    "mlx": "model.safetensors",
    "mlx-config": "config.json",
    "mlx-adapter": "adapters.safetensors",
    "patterns": "types.txt",
    "precision-map": "map.yaml",
    "layout-file": "own.yaml",
    "template": "chat.jinja",
    "text": "text.jsonl",
}
# The files that a flag names, and the job that reads each.
_FLAGS = {
    "types.txt": lambda path: {"to": "gguf", "quant": "q8_0", "precision": path},
    "map.yaml": lambda path: {"to": "gguf", "precision": path},
    "own.yaml": lambda path: {"to": str(path), "accept": "missing_tensors"},
    "chat.jinja": lambda path: {"set": {"chat_template": f"@{path}"}},
}
_SMALL_LLAMA = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1}
_SMALL_LLAMA |= {"num_attention_heads": 4}
_READ_FOR_GGUF = ("tokenizer.json", "tokenizer.model", "README.md")  # other targets copy these


class MemoryFolder(Folder):
    def __init__(self, files):
        super().__init__("sample")
        self.files = files

    def _list(self, path):
        return entries_under(list(self.files), path)

    def _open(self, path):
        return Blob.holding(self.files[path], path)


class Sample:
    def __init__(self, folder, victim):
        self.folder, self.files, self.victim = folder, contents(folder), victim
        self.original = self.files[victim]

    def read(self, data):
        """Plans a conversion, and reads the first tile of each tensor. True if all went well."""
        if self.victim in (*_FLAGS, "text.jsonl"):
            return self._read_by_flag(data)
        named = self.victim if len(self.files) == 1 else None
        job = Job(Options(to="gguf" if self.victim in _READ_FOR_GGUF else None))
        if self.victim == "adapters.safetensors":  # its files do not describe its model
            job = Job(Options(set=_SMALL_LLAMA))
        with contextlib.suppress(RefoldError):
            source = Source(MemoryFolder(self.files | {self.victim: data}), named)
            if self.victim.startswith("imatrix"):
                return read_imatrix(source.folder.open(self.victim), self.victim) is not None
            for file in translate(source, job).draft.files():
                for tensor in (segment.tensor for segment in file.segments):
                    for rows, cols in tiles(tensor.rows, tensor.cols, 4096):
                        tensor.read(rows, cols, tensor.codec.value_type)
                        break
            return True
        return False

    def _read_by_flag(self, data):
        with TemporaryDirectory() as work, contextlib.suppress(RefoldError):
            (path := Path(work, self.victim)).write_bytes(data)
            if self.victim not in _FLAGS:
                return read_text(path, "--calibrate", 64) is not None
            source, flags = self.folder.with_name("tokenizer-json"), _FLAGS[self.victim](path)
            return refold.convert(source, Path(work, "out"), dry_run=True, **flags) is not None
        return False
