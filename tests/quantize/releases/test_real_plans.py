"""Every real config of a family that GGUF holds plans to it, over sparse files.

Only the number of experts is cut, since it sets the time. The benchmarks plan a whole mixture.
"""

import json
import math
import re

import pytest

import refold
from refold.catalog import family_of, multimodal_of
from refold.catalog.wrappers import is_wrapper, language_config
from refold.model.config import with_version_4_keys
from refold.spellings.gguf.architectures import architectures_of
from tests.quantize.releases import inventories
from tests.support import oracles, sparse
from tests.support.models import config_of


def family_in(folder):
    family = family_of(with_version_4_keys(language_config(config_of(folder))))
    has_shapes = family and family.name != "baichuan-alibi"  # which tests/layouts/dialects plans
    return family if has_shapes and architectures_of(family) else None


EXPERTS, EXPERT_COUNTS = 16, ("num_experts", "num_local_experts", "n_routed_experts")
TOWER = re.compile("vision|visual|audio|multi_modal")
FOLDERS = [p.parent for p in sorted(oracles.REAL.glob("*/config.json")) if family_in(p.parent)]
# The releases that llama.cpp computes otherwise, whatever the file says.
RUN_AS_ANOTHER_MODEL = {"kimi-k2-instruct": ["rope_scaling"], "llama-4-scout": ["vision_tower"]}


def with_few_experts(config, names):
    """Return the config and the index's names."""
    counts = {key: min(config[key], EXPERTS) for key in EXPERT_COUNTS if config.get(key)}
    if "text_config" in config:
        counts["text_config"], _ = with_few_experts(config["text_config"], None)
    numbers = {name: re.search(r"experts\.(\d+)\.", name) for name in names or ()}
    return config | counts, {name for name, n in numbers.items() if not n or int(n[1]) < EXPERTS}


def written(folder, config, stored):
    places = {name: f"part-{i // 600}.safetensors" for i, name in enumerate(stored)}
    sparse.write_sparse_shards(folder, stored, places)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("source", FOLDERS, ids=lambda folder: folder.name)
def test_the_plan_holds_every_weight(source, tmp_path):
    config, names, family = config_of(source), inventories.indexed_names(source), family_in(source)
    if "quantization" in config:  # a conversion by MLX, whose config is otherwise the release's
        config, names = {k: v for k, v in config.items() if "quantization" not in k}, None
    config, names = with_few_experts(config, names)
    wrapper = multimodal_of(config)
    if is_wrapper(config):
        shapes = inventories.saved_shapes(config)
    else:
        shapes = inventories.saved_shapes(config, family.name, family.architecture)
    if names:
        shapes = inventories.as_indexed(shapes, names)
    stored = inventories.quantized(shapes, config)
    assert not names or sorted(stored.keys() ^ names)[:9] == []

    text_only = is_wrapper(config) and not (wrapper and wrapper.towers_in(config))
    folder = written(tmp_path / "in", config, stored)
    accept = RUN_AS_ANOTHER_MODEL.get(source.name, [])
    options = {"dry_run": True, "text_only": text_only, "accept": accept}
    report = refold.convert(folder, tmp_path / "out.gguf", **options)
    assert report.accepted == accept

    sizes = {name: math.prod(shape) for name, shape in shapes.items() if "inv_freq" not in name}
    towers = sum(size for name, size in sizes.items() if TOWER.search(name))
    planned = {row["name"]: math.prod(row["shape"]) for row in report.tensors}
    if not any(name.endswith("head.weight") for name in sizes):
        planned.pop("output.weight", None)  # some architectures store a tied head
    weights = sum(size for name, size in planned.items() if not name.startswith("rope_"))
    expected = sum(sizes.values()) - (towers if text_only else 0)
    if "roberta" in family.name:  # llama.cpp holds no positions before the first real one
        expected -= (config["pad_token_id"] + 1) * config["hidden_size"]
    assert weights == expected
