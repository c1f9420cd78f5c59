"""A codebook folder, read and changed as a user would, without refold."""

import contextlib
import json

from tests.support import oracles

safetensors_torch = oracles.module("safetensors.torch")


def entries(student):
    return json.loads((student / "codebook.json").read_text())["tensors"]


def load(student):
    return safetensors_torch.load_file(student / "arrays.safetensors")


@contextlib.contextmanager
def editing(path):
    """The arrays of a safetensors file or the document of a JSON one, saved afterwards."""
    if path.suffix == ".json":
        yield (document := json.loads(path.read_text()))
        path.write_text(json.dumps(document))
    else:
        yield (arrays := safetensors_torch.load(path.read_bytes()))
        safetensors_torch.save_file(arrays, path)
