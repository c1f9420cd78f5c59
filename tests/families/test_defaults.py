"""Each family's defaults against its config class, so that no fact is forgotten."""

import math
import re

import pytest

from refold.model.config import with_version_4_keys
from refold.model.facts import resolve
from refold.model.model import Model
from tests.families import tiny
from tests.support.models import torch, transformers

# Keys that only training or generation reads.
HARMLESS = re.compile(
    r"^_|drop|initializer|_token_id$|use_cache|pretraining_tp|^summary_|router_(aux|z|jitter)"
    r"|output_router_logits|num_logits_to_keep|rescale_prenorm_residual|torch_dtype"
)


def stock_config(name):
    return with_version_4_keys(transformers.AutoConfig.for_model(name).to_dict())


def unknown_keys(config, known, prefix=""):
    """Yield the keys that are not known, with a dot for those of a section that is partly known."""
    for key, value in ((prefix + key, value) for key, value in config.items()):
        if key in known:
            continue
        if isinstance(value, dict) and any(each.startswith(f"{key}.") for each in known):
            yield from unknown_keys(value, known, f"{key}.")
        else:
            yield key


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_an_empty_config_is_the_classs_own(name):
    family = tiny.FAMILIES[name]
    ours, theirs = resolve(family, {}), resolve(family, stock_config(name))
    assert ours.maths == theirs.maths
    assert ours.geometry == theirs.geometry
    assert {key: ours.facts[key] for key in family.defaults} == {
        key: theirs.facts[key] for key in family.defaults
    }


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_every_key_of_the_class_is_accounted_for(name):
    family, general = tiny.FAMILIES[name], transformers.PretrainedConfig().to_dict()
    known = {*family.known_facts, *family.synonyms, *tiny.listed("IGNORED").get(name, ())}
    unknown = (key for key in unknown_keys(stock_config(name), known) if not HARMLESS.search(key))
    assert [key for key in unknown if key.rpartition(".")[2] not in general] == []


# What scripts put into the config of every family, whether or not its code reads them.
FOREIGN = {"num_key_value_heads": 4, "head_dim": 20, "intermediate_size": 72}
FOREIGN |= {"attention_bias": True, "mlp_bias": True}


def parameter_counts(name, **changes):
    config = tiny.config_of(name, **changes)
    with torch.device("meta"):
        theirs = tiny.class_of(name)(config).num_parameters()
    model = Model(tiny.FAMILIES[name], with_version_4_keys(config.to_dict()))
    return sum(math.prod(model.geometry.shape(key)) for key in model.implied_keys()), theirs


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_key_that_the_class_lacks_changes_the_shapes_only_if_it_does_in_transformers(name):
    stock, (ours, theirs) = tiny.config_of(name), parameter_counts(name)
    wrong = []
    for key, value in FOREIGN.items():
        if key not in stock.to_dict() | stock.attribute_map and not hasattr(type(stock), key):
            try:
                now = parameter_counts(name, **{key: value})
            except (ValueError, AttributeError):  # transformers refuses it
                continue
            wrong += [key] * (now[0] - ours != now[1] - theirs)
    assert wrong == []
