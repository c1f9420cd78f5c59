"""MTP layers as releases store them, which transformers neither loads nor saves."""

import json

from tests.support import models
from tests.support.models import torch

HIDDEN = 256


def copied(tensors, layer, place):
    """A layer's tensors under another prefix, with other values."""
    return {place + n.removeprefix(layer): -t for n, t in tensors.items() if n.startswith(layer)}


def drawn(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        f"{n}.weight": torch.randn(s, generator=generator).bfloat16() for n, s in shapes.items()
    }


def joining(*names):
    """Two norms, the projection that joins their results, and the last norm."""
    shapes = ((HIDDEN,), (HIDDEN,), (HIDDEN, 2 * HIDDEN), (HIDDEN,))
    return drawn(dict(zip(names, shapes, strict=True)))


def of_qwen(tensors):
    own = joining("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    return copied(tensors, "model.layers.2.", "mtp.layers.0.") | own


def of_nemotron(tensors):
    own = ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
    return (
        copied(tensors, "backbone.layers.2.", "mtp.layers.0.")
        | copied(tensors, "backbone.layers.3.", "mtp.layers.1.")
        | joining(*(f"mtp.layers.{name}" for name in own))
    )


def as_released_qwen4(folder):
    """With its MTP layer, and the older name for a layer with attention."""
    tensors, mixer = models.tensors(folder), "hyper_connection_mixer."
    own = {"pre_fc_norm_embedding": (HIDDEN,), "pre_fc_norm_hidden": (3 * HIDDEN,)}
    own |= dict.fromkeys(("fc_embedding", "fc_hidden"), (HIDDEN, HIDDEN))
    tensors |= drawn({f"mtp.{name}": shape for name, shape in own.items()})
    tensors |= copied(tensors, "model.layers.2.", "mtp.layers.0.")
    tensors |= copied(tensors, f"model.{mixer}", f"mtp.{mixer}")
    text = json.dumps(models.config_of(folder)).replace("indexed_attention", "full_attention")
    # transformers would rename that type for the converter, which then leaves out the indexer's
    # ratio. A value that transformers rejects makes the converter read the file itself.
    unread = {"use_cache": "yes"}
    models.save(folder, tensors, json.loads(text) | {"mtp_num_hidden_layers": 1} | unread)
