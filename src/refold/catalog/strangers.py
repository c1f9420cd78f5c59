"""What refold can say of a config that may have no family, since its tensors travel by name."""

from refold.catalog import all_families, family_named
from refold.model import layer_keys
from refold.model.config import Config
from refold.model.layer_keys import LayerKey
from refold.model.rows import as_row, only
from refold.spellings.hf import in_hf

# Only of architectures that have no family. One that has says so in its own file.
_CONV1D_TYPES = ("openai-gpt", "imagegpt", "decision_transformer", "btlm", "jais")
CONV1D_MODULES = (".c_attn.", ".q_attn.", ".c_proj.", ".c_fc.", ".c_fc2.")
_LAYER_KEYS: dict[str, LayerKey] = {
    "attn_layer_idx": layer_keys.numbers,
    "global_attn_idx": layer_keys.numbers,
    "hybrid_layer_ids": layer_keys.numbers,
    "moe_layer_freq": layer_keys.period,
}


def has_conv1d(config: Config) -> bool:
    """Return whether a model's projections keep their weights as inputs by outputs."""
    if family := family_named(config.get("model_type")):
        return any(as_row(row).transposed for row in only(in_hf(family).rows, ["o"]).values())
    return config.get("model_type") in _CONV1D_TYPES


def layer_keys_of(config: Config) -> dict[str, LayerKey]:
    """Return how a cut changes each key. Where its family is silent, other families say."""
    usual = {key: rule for f in all_families().values() for key, rule in f.layer_keys.items()}
    family = family_named(config.get("model_type"))
    return _LAYER_KEYS | usual | dict(family.layer_keys if family else {})
