"""Tokenizers without a model around them: as GGUF keys, as files, and in each library."""

import json
import struct

from refold.containers.gguf.keys import all_typed
from refold.containers.gguf.reader import open_gguf
from refold.containers.gguf.values import encode_string
from refold.model.model import Model, Origin
from refold.storage.blob import Blob
from refold.storage.locate import locate
from refold.tensors.notes import Notes
from refold.tokenizers.comparison import compare_tokenizers
from refold.tokenizers.to_files import tokenizer_files
from refold.tokenizers.to_gguf import tokenizer_metadata
from tests.support import oracles

tokenizers = oracles.module("tokenizers")


def files_in(folder):
    paths = (p for p in folder.iterdir() if p.is_file() and p.suffix != ".safetensors")
    return {path.name: Blob.holding(path.read_bytes(), path.name) for path in paths}


def config_in(files):
    return json.loads(files["config.json"].read()) if "config.json" in files else {}


def to_keys(files, rows=None, notes=None, **settings):
    config = config_in(files)
    return tokenizer_metadata(
        files, config, rows or config["vocab_size"], notes or Notes(), settings
    )


def to_files(metadata):
    return tokenizer_files(metadata, Notes())


def keys_in(path):
    return open_gguf(locate(path)).metadata


def save_keys(metadata, path):
    """Write a GGUF without tensors, which is enough for llama-tokenize."""
    metadata = all_typed({"general.architecture": "llama"}) | metadata
    entries = (
        encode_string(k) + struct.pack("<I", v.kind) + v.encoded for k, v in metadata.items()
    )
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(metadata)) + b"".join(entries))
    return path


def save_files(files, folder):
    folder.mkdir()
    for name, blob in files.items():
        (folder / name).write_bytes(blob.read())
    return folder


def loaded(files):
    return tokenizers.Tokenizer.from_str(files["tokenizer.json"].read().decode())


def compare(*sides):
    """Compare two tokenizers, each given as files or as GGUF keys."""
    return compare_tokenizers(
        *(
            Model(None, {}, origin=Origin("gguf", metadata=side))
            if "tokenizer.ggml.model" in side
            else Model(None, config_in(side), files=side)
            for side in sides
        )
    )
