"""The models that the savers train. Two ranks cut their odd sizes unevenly."""

from tests.support import models, oracles
from tests.support.models import torch

SIZES = {"vocab_size": 201, "intermediate_size": 161, "mlp_bias": True}
LORA = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "down_proj"]}


def llama(dtype="float32", **config):
    return models.make_tiny(
        "llama", dtype, architectures=["LlamaForCausalLM"], **SIZES | config
    ).train()


def with_lora(model):
    peft = oracles.module("peft")
    return peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights=False))


def loss(model):
    tokens = torch.tensor(models.TOKENS)
    return model(tokens, labels=tokens).loss
