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


def last_layer(tensors):
    return max(int(name.split(".")[2]) for name in tensors if name.startswith("model.layers."))


def of_qwen(tensors):
    own = joining("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
    attends = max(int(name.split(".")[2]) for name in tensors if ".self_attn." in name)
    return copied(tensors, f"model.layers.{attends}.", "mtp.layers.0.") | own


def further_layer(tensors, norm="shared_head.norm", head="shared_head.head"):
    """One more layer, as DeepSeek has it. With a `head`, it has copies of the model's two ends."""
    last = last_layer(tensors)
    place = f"model.layers.{last + 1}."
    own = joining(*(place + name for name in ("enorm", "hnorm", "eh_proj", norm)))
    embedding = tensors["model.embed_tokens.weight"]
    if head:
        own[f"{place}embed_tokens.weight"] = embedding
        own[f"{place}{head}.weight"] = tensors.get("lm_head.weight", embedding)
    return copied(tensors, f"model.layers.{last}.", place) | own


def of_mimo(tensors):
    """Three layers, each with sliding attention and a dense MLP."""
    found = {}
    for place in (f"model.mtp.layers.{number}." for number in range(3)):
        found |= copied(tensors, "model.layers.0.self_attn.", f"{place}self_attn.")
        found |= copied(tensors, "model.layers.1.mlp.", f"{place}mlp.")
        found |= drawn(
            {place + name: (HIDDEN,) for name in ("input_layernorm", "pre_mlp_layernorm")}
        )
        found |= joining(*(place + n for n in ("enorm", "hnorm", "eh_proj", "final_layernorm")))
    return found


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
