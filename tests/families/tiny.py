"""A tiny model of any family, made by transformers with its default save settings."""

import copy
import functools
import importlib
from pathlib import Path

from refold.catalog import all_families
from refold.spellings.hf import in_hf
from tests.layouts.gguf import home_made
from tests.support import models
from tests.support.models import torch, transformers

# Every axis has its own size, rows fit K-quants, and q and o are square where heads fill `hidden`.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "vocab_size": 600,
    "max_position_embeddings": 384,
    "sliding_window": 5,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 160,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
PROMPT = "the quick brown fox jumps over 333 lazy dogs, then thinks of other things"
LOADABLE = {name: f for name, f in sorted(all_families().items()) if not f.own_code}
# Those that exist only inside a multimodal model are judged there, by test_towers.py.
FAMILIES = {n: f for n, f in LOADABLE.items() if not (f.alone or "towers" in in_hf(f).assumes)}
del FAMILIES["embedding_gemma2_text"]  # it has no head at all: see newer/test_embedding_gemma2.py
ENCODERS = [name for name, family in FAMILIES.items() if family.heads]


@functools.cache
def listed(table):
    """Merge the dicts of this name from every module in `settings`. A family needs no entry."""
    names = sorted(path.stem for path in (Path(__file__).parent / "settings").glob("*.py"))
    modules = (importlib.import_module(f"tests.families.settings.{name}") for name in names)
    return {key: value for module in modules for key, value in getattr(module, table, {}).items()}


def config_of(name, **changes):
    family = LOADABLE[name]
    facts = {*family.defaults, *({"num_key_value_heads"} & family.known_facts)}
    stock = transformers.AutoConfig.for_model(name)
    own = {fact: key for key, fact in family.renamed.items() if hasattr(stock, key)}
    sizes = {own.get(fact, fact): size for fact, size in SIZES.items() if fact in facts}
    sizes = {key: size for key, size in sizes.items() if key in vars(stock) or hasattr(stock, key)}
    settings = sizes | TOKENS | listed("CONFIGS").get(name, {}) | changes
    return transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))


def class_of(name):
    return getattr(transformers, FAMILIES[name].architecture)


def randomized(model, seed=0):
    """Vectors keep their usual size, so that a norm is near 1 or 0 as its family has it."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # distinct experts for each token
            scores = torch.rand(len(tensor), model.config.num_local_experts, generator=generator)
            tensor.copy_(scores.topk(tensor.shape[1]).indices)
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(noise * 0.06 if tensor.ndim > 1 else tensor.nan_to_num() + noise * 0.1)
    return model.to(torch.bfloat16).eval()


def save(name, folder, **changes):
    torch.manual_seed(0)
    randomized(class_of(name)(config_of(name, **changes))).save_pretrained(folder)
    home_made.save_bpe(folder)
    return folder


def add_mtp_layers(name, folder):
    """Give a saved model the MTP layers that its release has, and return their tensors."""
    keys, make = listed("MTP")[name]
    tensors = models.tensors(folder)
    added = make(tensors)
    models.save(folder, tensors | added, models.config_of(folder) | keys)
    return added


def load(name, folder, **changes):
    """In float32. It fails if transformers misses a tensor or leaves one unused."""
    config = transformers.AutoConfig.from_pretrained(folder)
    for key, value in changes.items():
        setattr(config, key, getattr(config, key) | value if isinstance(value, dict) else value)
    model, info = class_of(name).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()


def error(actual, expected):
    return float(
        torch.linalg.norm(torch.as_tensor(actual) - expected) / torch.linalg.norm(expected)
    )
