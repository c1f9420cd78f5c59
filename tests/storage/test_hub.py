"""Hub names, against a stand-in for the hub."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download

import refold
from refold.storage import retrying
from tests.support import adapters, cli
from tests.support.files import contents
from tests.support.hub import serve_hub

HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def versions(tiny, tmp_path_factory):
    """The first has a GGUF, and an adapter in a subfolder."""
    first = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("hub") / "first")
    refold.convert(tiny("llama", seed=2), first / "quants/model-F32.gguf", dtype="f32")
    adapters.train(tiny("llama"), first / "lora")
    return first, tiny("llama", seed=1)


@pytest.fixture
def hub(versions, tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_WAIT", 0.001)
    monkeypatch.chdir(tmp_path)
    branches = {"main": versions[0], "v2": versions[1], "refs/pr/1": versions[1]}
    with serve_hub(monkeypatch, tmp_path / "cache", "org/model", branches) as server:
        server.branches = branches
        yield server


@pytest.mark.parametrize(
    ("name", "version", "path"),
    [
        ("org/model", 0, ""),
        ("org/model@v2", 1, ""),
        ("org/model@refs/pr/1", 1, ""),
        ("org/model/model.safetensors@v2", 1, ""),
        ("org/model/quants/model-F32.gguf", 0, "quants/model-F32.gguf"),
        ("org/model/lora", 0, "lora"),
        ("hf://org/model@v2", 1, ""),
        ("{}/org/model/blob/main/quants/model-F32.gguf", 0, "quants/model-F32.gguf"),
        ("{}/org/model/tree/main/lora", 0, "lora"),
    ],
)
def test_a_name_may_have_a_file_a_folder_and_a_revision(hub, versions, name, version, path):
    verdict = refold.diff(name.format(hub.url), versions[version] / path, bytes=True).verdict
    assert verdict == "identical"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/model@v3", "no branch, tag or commit v3"),
        ("org/model/absent.gguf", "no such file in this repository"),
        ("org/other", "does not have or does not allow"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, name, message):
    with pytest.raises(refold.RefoldError, match=message):
        refold.open(name)


def test_a_mistyped_local_path_is_not_sent_to_the_hub(hub, tmp_path):
    (tmp_path / "runs/last").mkdir(parents=True)
    for path in ("runs/model.gguf", "runs/last/weights"):
        with pytest.raises(refold.RefoldError, match=r"no such file or folder\.$"):
            refold.open(path)
    assert next(hub.requests) == 1


def test_a_branch_that_moves_midway_is_still_read_at_one_commit(hub, versions):
    weights = refold.open("hf://org/model")
    hub.branches["main"] = versions[1]
    assert np.array_equal(weights[HEAD], refold.open(versions[0])[HEAD])


def test_inspect_downloads_nothing(hub, tmp_path):
    assert cli.run("inspect", "org/model", "--json").json["family"] == "llama"
    assert not list((tmp_path / "cache").glob("*/blobs/*"))


@pytest.mark.parametrize("absence", ["offline", "down"])
def test_what_was_downloaded_works_without_the_hub(hub, tmp_path, monkeypatch, absence):
    refold.convert("org/model@v2", "online", lora="org/model/lora")
    if absence == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.meddle = lambda *answer: (503, {}, b"")
    report = refold.convert("org/model@v2", "cached", lora="org/model/lora")
    assert contents(tmp_path / "cached") == contents(tmp_path / "online")
    assert any("only the cached files" in warning for warning in report.warnings)
    with pytest.raises(refold.RefoldError, match="no such file in the cached copy"):
        refold.open("org/model/quants/model-F32.gguf")
    cause = "HF_HUB_OFFLINE is set" if absence == "offline" else "status 503"
    with pytest.raises(refold.RefoldError, match=cause):
        refold.open("org/other")


def test_a_file_that_was_never_downloaded_is_not_taken_for_absent(hub, monkeypatch):
    snapshot_download("org/model", allow_patterns="*.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(refold.RefoldError, match=r"config\.json: was never downloaded"):
        refold.convert("org/model", "cached")


@pytest.mark.parametrize(
    "name", ["org/gated", "hf://org/gated", "{}/org/gated/resolve/main/model.safetensors"]
)
def test_a_gated_model_is_sent_the_token_and_never_shows_it(versions, tmp_path, monkeypatch, name):
    with serve_hub(monkeypatch, tmp_path, "org/gated", {"main": versions[1]}, "hf_good") as hub:
        refused = cli.run("diff", name.format(hub.url), versions[1])
        monkeypatch.setenv("HF_TOKEN", "hf_good")
        assert cli.run("diff", name.format(hub.url), versions[1]).status == 0
    assert (refused.status, "hf auth login" in refused.stderr) == (2, True)
    assert "hf_not_allowed" not in refused.stderr
