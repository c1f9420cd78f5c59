"""Each family's defaults against its config class, so that no fact is forgotten."""

import re

import pytest

from refold.model.config import with_version_4_keys
from refold.model.facts import resolve
from tests.conformance import tiny
from tests.support.models import transformers

# Keys that only training or generation reads.
HARMLESS = re.compile(
    r"^_|drop|initializer|_token_id$|use_cache|pretraining_tp|^summary_|router_(aux|z|jitter)"
    r"|output_router_logits|num_logits_to_keep|torch_dtype"
)


def stock_config(name):
    return with_version_4_keys(transformers.AutoConfig.for_model(name).to_dict())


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
    known = {*family.known_facts, *family.synonyms, *general, *tiny.listed("IGNORED").get(name, ())}
    assert [
        key for key in stock_config(name) if key not in known and not HARMLESS.search(key)
    ] == []
