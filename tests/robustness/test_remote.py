"""Sources behind URLs, served on loopback."""

import logging

import pytest

import refold
from refold.conversion import plan
from refold.storage import remote
from tests.support import cli, oracles
from tests.support.files import contents
from tests.support.gpt_oss import save_mxfp4
from tests.support.web import serve

TARGETS = [
    ("my llama", {"to": "meta", "tp": 2}),
    ("my llama", {"dtype": "f16", "container": "torch"}),
    ("gpt-oss", {"experts": "split"}),
    ("gpt-oss", {"dtype": "bf16"}),
]


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(plan, "TILE_BYTES", 2**16)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    llama = tiny("llama", vocab_size=8000, intermediate_size=1280)
    refold.convert(llama, root / "my llama", max_shard_size="2MB")
    save_mxfp4(root / "gpt-oss", intermediate_size=640)
    return root


def size_of(folder):
    return sum(map(len, contents(folder).values()))


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(("name", "flags"), TARGETS)
def test_a_server_that_drops_connections_gives_the_local_result(root, tmp_path, name, flags, lists):
    refold.convert(root / name, tmp_path / "local", **flags)
    with serve(root, drops=7, lists=lists) as server:
        refold.convert(f"{server.url}/{name}", tmp_path / "remote", threads=3, **flags)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert server.sent <= 1.2 * size_of(root / name)


def test_inspect_and_dry_run_fetch_only_headers(root, tmp_path):
    shard = next((root / "my llama").glob("*.safetensors")).name
    with serve(root) as server:
        summary = cli.run("inspect", f"{server.url}/my%20llama/{shard}", "--json").json
        refold.convert(f"{server.url}/my llama/", tmp_path / "out", to="meta", dry_run=True)
    assert (
        summary["parameters"] == cli.run("inspect", root / "my llama", "--json").json["parameters"]
    )
    assert server.sent < size_of(root / "my llama") / 20


def test_a_lost_connection_keeps_the_work(root, tmp_path):
    refold.convert(root / "my llama", tmp_path / "local")
    with serve(root) as server:
        url, size = f"{server.url}/my llama", size_of(root / "my llama")
        server.dies_after = 0.7 * size
        with pytest.raises(refold.RefoldError, match=r"no answer in 8 tries.*\n.*same command"):
            refold.convert(url, tmp_path / "remote")
        assert not (tmp_path / "remote").exists()
        server.sent, server.dies_after = 0, 2 * size
        refold.convert(url, tmp_path / "remote")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert server.sent < 0.5 * size


def test_a_server_that_ignores_ranges_is_named(root):
    with (
        serve(root, ranges=False) as server,
        pytest.raises(refold.RefoldError, match="ignores range"),
    ):
        refold.open(f"{server.url}/gpt-oss")


def test_secrets_in_a_url_are_used_and_never_shown(root, tmp_path):
    with serve(root, token="s3cret") as server:
        url = server.url.replace("//", "//me:passw0rd@") + "/gpt-oss"
        results = [
            cli.run("convert", f"{url}?token=s3cret", tmp_path / "out", "--json"),
            cli.run("inspect", f"{url}/absent.safetensors?token=s3cret"),
            cli.run("inspect", f"{url}/model.safetensors?token=s3cret2"),
            cli.run("diff", f"{url}?token=s3cret", tmp_path / "out"),
        ]
    assert [result.status for result in results] == [0, 2, 2, 0]
    assert "not found" in results[1].stderr
    assert "access was refused" in results[2].stderr
    shown = "".join(result.stdout + result.stderr for result in results)
    assert "s3cret" not in shown
    assert "passw0rd" not in shown


@pytest.mark.parametrize("source", ["owner/gated", "hf://owner/gated"])
def test_a_gated_repository_gets_a_clear_message(tmp_path, monkeypatch, source):
    import huggingface_hub
    from huggingface_hub import constants

    with serve(tmp_path, token="never given") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi().model_info)
        monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
        result = cli.run("inspect", source)
    assert (result.status, "gated" in result.stderr, "s3cret" in result.stderr) == (2, True, False)
    assert next(server.requests) > 1


@pytest.fixture
def s3(monkeypatch):
    moto, s3fs = oracles.module("moto.server"), oracles.module("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    yield s3fs.S3FileSystem(skip_instance_cache=True)
    server.stop()


def test_s3_gives_the_local_result(root, s3, tmp_path, monkeypatch):
    s3.mkdir("bucket")
    s3.put(f"{root}/", "bucket/models/", recursive=True)
    fetched, request = [], remote.RemoteFile._request

    def counted(file, start, stop):
        fetched.append(stop - start)
        return request(file, start, stop)

    monkeypatch.setattr(remote.RemoteFile, "_request", counted)
    for name, flags in TARGETS[::2]:
        fetched.clear()
        refold.convert(root / name, tmp_path / "local", force=True, **flags)
        refold.convert(f"s3://bucket/models/{name}", tmp_path / "remote", force=True, **flags)
        assert contents(tmp_path / "remote") == contents(tmp_path / "local")
        assert 0.9 < sum(fetched) / size_of(root / name) <= 1.2
    with pytest.raises(refold.RefoldError, match="not found"):
        refold.open("s3://bucket/absent")
