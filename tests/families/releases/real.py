"""Every real config, and the tensors that its release stores."""

import re

from refold.catalog import family_of, multimodal_of
from refold.catalog.wrappers import is_wrapper, language_config
from refold.layouts.common.resolve_config import describe_stated
from refold.model.config import with_version_4_keys
from refold.model.mapping.slots import slots
from refold.model.model import add_prefix
from refold.model.traits import Trait
from refold.spellings.hf import hf_table
from tests.layouts.dialects.test_real_indexes import stored_state
from tests.quantize.releases import inventories
from tests.support import oracles
from tests.support.models import config_of, transformers

FOLDERS = {
    path.parent.name: path.parent
    for root in (oracles.REAL, oracles.REAL.with_name("releases"))
    for path in sorted(root.glob("*/config.json"))
}
_DIALECTS = ("baichuan", "internlm", "internlm2", "mixformer-sequential")


def released(name):
    """Return a release's config, and its index's names if it has one that is not MLX's."""
    config = config_of(FOLDERS[name])
    if "quantization" in config:  # a conversion by MLX, whose config is otherwise the release's
        return {k: v for k, v in config.items() if "quantization" not in k}, None
    return config, inventories.indexed_names(FOLDERS[name])


def family_in(config):
    return family_of(with_version_4_keys(language_config(config)))


def stock_class(config):
    """Return transformers' `model_type` and class for a config, or None if it has none."""
    kind = multimodal_of(config) if is_wrapper(config) else family_in(config)
    if kind and config["model_type"] in transformers.CONFIG_MAPPING and not kind.own_code:
        return kind.name, kind.architecture
    return None


def shapes_by_refold(config, trait=None, form=None):
    """Return name: shape by refold's own table, for tensors that no class of transformers has."""
    model = describe_stated(with_version_4_keys(language_config(config)))
    keys = [k for k in model.possible_keys() if trait in model.traits(k)] if trait else None
    keys = model.implied_keys() if keys is None else keys
    found = slots(hf_table(model.family, form), keys, model.geometry, model.layers)
    wrapper = multimodal_of(config) if is_wrapper(config) else None
    return {add_prefix(s.name, wrapper.prefixes if wrapper else ()): s.shape for s in found}


def mtp_shapes(config, names, others=()):
    """Return the MTP layers that a release has, by its index or else by its config.

    Their experts are split if those among the `others` are.
    """
    depth = family_in(config).tower.mtp_depth
    if names is None and not language_config(config).get(depth):
        return {}
    form = "split" if any(".experts.0." in name for name in others) else None
    shapes = shapes_by_refold(config, Trait.MTP, form)
    return {name: shape for name, shape in shapes.items() if names is None or name in names}


def as_indexed(tensors, names):
    """Give tensors the names of an index, whose towers may have transformers 4's prefix."""
    if names and any(name.startswith("vision_tower.vision_model.") for name in names):
        return {re.sub("^vision_tower", r"\g<0>.vision_model", n): t for n, t in tensors.items()}
    return tensors


def stored_shapes(config, names):
    """Return name: shape for a whole release, before any quantization."""
    if config["model_type"] in _DIALECTS:
        shapes = {name: tuple(t.shape) for name, t in stored_state(config).items()}
    else:
        stock = stock_class(config)
        shapes = inventories.saved_shapes(config, *stock) if stock else shapes_by_refold(config)
        shapes = as_indexed(shapes, names) | mtp_shapes(config, names, shapes)
    return inventories.as_indexed(shapes, names) if names else shapes
