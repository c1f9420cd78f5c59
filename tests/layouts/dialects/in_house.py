"""An in-house model with its own `model_type` and code, which transformers saves and runs."""

import json

from tests.layouts.gguf import home_made
from tests.support import models
from tests.support.models import torch, transformers

CODE = """
import torch
from transformers import {stock}Config, {stock}ForCausalLM

class AcmeConfig({stock}Config):
    model_type = "acme"

class AcmeForCausalLM({stock}ForCausalLM):
    config_class = AcmeConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers if config.steered else ():
            layer.steering = torch.nn.Parameter(torch.zeros(config.hidden_size))
            layer.register_forward_hook(lambda layer, _, hidden: hidden + layer.steering)
"""
IDENTITY = {
    "model_type": "acme",
    "architectures": ["AcmeForCausalLM"],
    "auto_map": {
        "AutoConfig": "modeling_acme.AcmeConfig",
        "AutoModelForCausalLM": "modeling_acme.AcmeForCausalLM",
    },
}
STEERING = "model.layers.{layer}.steering"


def save(folder, family="llama", *, steered=False):
    stock = models.make_tiny(family, vocab_size=600)
    state = stock.state_dict()
    for layer in range(2 * steered):
        state[STEERING.format(layer=layer)] = torch.randn(96).bfloat16()
    config = json.loads(stock.config.to_json_string()) | IDENTITY | {"steered": steered}
    models.save(folder, state, config)
    code = CODE.format(stock=type(stock).__name__.removesuffix("ForCausalLM"))
    (folder / "modeling_acme.py").write_text(code)
    home_made.save_bpe(folder)
    return folder


def logits(folder, monkeypatch):
    """By the folder's own code."""
    cache = folder.with_name(f"{folder.name}-modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(cache))
    model = models.load(folder, trust_remote_code=True)
    assert type(model).__name__ == "AcmeForCausalLM"
    return models.logits(model)


def write_layout(path, **keys):
    path.write_text(json.dumps({"version": 2, "name": "acme", "family": "llama"} | keys))
    return path
