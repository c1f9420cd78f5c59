"""`refold explain`, and the roles in `refold inspect --tensors`."""

import numpy as np
import pytest

from refold.catalog import all_families
from tests.compare.faults import random_llama, save
from tests.support import cli


def explained(*arguments):
    return cli.run("explain", *arguments, "--json").json


def test_one_role_is_followed_through_every_layout():
    found = explained("deepseek_v3")
    assert found["roles"]["k_up"]["axes"] == "head* nope | kv_rank"
    places = {
        (layout["layout"], tensor["name"].rpartition(".")[2], tensor["order"])
        for layout in found["layouts"]
        for tensor in layout["tensors"]
        if "k_up" in tensor["roles"]
    }
    assert places == {
        ("mlc", "kv_b_proj", "k_up, v_up in turn for each head"),
        ("mlc", "w_uk{|}", "as head | kv_rank | nope"),
        ("hf", "kv_b_proj", "k_up, v_up in turn for each head"),
        ("gguf", "attn_k_b", "as head | kv_rank | nope"),
        ("mlx", "embed_q", "as head | kv_rank | nope"),
        ("megatron", "linear_kv_up_proj", "k_up, v_up in turn for each head"),
    }


def test_a_layout_shows_its_keys_and_what_its_engine_assumes():
    [layout] = explained("gemma2", "--layout", "gguf")["layouts"]
    assert layout["keys"]["embedding_length"] == "hidden_size"
    assert "mended in the weights" in layout["assumes"]["query_pre_attn_scalar"]
    assert "src/models/gemma2.cpp" in cli.run("explain", "gemma2", "--layout", "gguf").stdout


def test_every_role_of_every_family_can_be_looked_up():
    for name, family in all_families().items():
        assert explained(name)["roles"].keys() == family.roles.keys()


def test_a_checkpoint_gives_its_own_sizes(tmp_path):
    tensors, config = random_llama()
    found = explained(save(tmp_path / "hf", tensors, config))
    assert found["roles"]["down"]["sizes"] == {
        "hidden": config["hidden_size"],
        "ff": config["intermediate_size"],
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["lama"], "neither a path nor a family"), (["bert", "--layout", "meta"], "does not hold")],
)
def test_what_is_unknown_is_an_error(arguments, cause):
    result = cli.run("explain", *arguments)
    assert result.status == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("flags", "name", "roles"),
    [
        (["--to", "megatron", "--tp", 2], "linear_qkv.weight", ["q", "k", "v"]),
        (["--to", "mlx", "--quant", "q4", "--set", "group_size=32"], "down_proj.scales", ["down"]),
        (["--to", "gguf"], "ffn_gate.weight", ["gate"]),
    ],
)
def test_inspect_gives_the_roles_of_each_stored_tensor(tmp_path, flags, name, roles):
    source = save(tmp_path / "hf", *random_llama())
    assert cli.run("convert", source, tmp_path / "out", *flags).status == 0
    rows = cli.run("inspect", tmp_path / "out", "--tensors", "--json").json["tensors"]
    assert {tuple(row["roles"]) for row in rows if row["name"].endswith(name)} == {tuple(roles)}


def test_a_stray_has_no_role(tmp_path):
    tensors, config = random_llama()
    stray = {"ema.model.norm.weight": np.ones(3, np.float32)}
    source = save(tmp_path / "hf", tensors | stray, config)
    rows = cli.run("inspect", source, "--json").json["tensors"]
    assert [row["name"] for row in rows if not row["roles"]] == [*stray]
