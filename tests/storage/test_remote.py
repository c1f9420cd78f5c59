"""Sources behind URLs, served on loopback."""

import itertools
import os
import shutil
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

import refold
from refold.basics.threads import ordered_map
from refold.storage import buckets, retrying
from refold.write import plan
from tests.support import cli
from tests.support.files import contents
from tests.support.gpt_oss import save_mxfp4
from tests.support.s3 import serve_s3
from tests.support.web import file_answer, serve

TARGETS = [
    ("my llama", {"to": "meta", "tp": 2}),
    ("my llama", {"dtype": "f16", "container": "torch"}),
    ("gpt-oss", {"experts": "split"}),
    ("gpt-oss", {"dtype": "bf16"}),
]


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_WAIT", 0.0003)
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
        with pytest.raises(refold.RefoldError, match=r"no answer in 10 tries.*\n.*same command"):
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
            cli.run("inspect", f"{url}/?token=s3cret2"),
        ]
    assert [result.status for result in results] == [0, 2, 2, 0, 2]
    assert "not found" in results[1].stderr
    assert "access was refused" in results[2].stderr
    assert "access was refused" in results[4].stderr
    shown = "".join(result.stdout + result.stderr for result in results)
    assert "s3cret" not in shown
    assert "passw0rd" not in shown


def is_range(request):
    return "Range" in request.headers and request.path.endswith(".safetensors")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("shifted", "and sent bytes 1 to"), ("unsaid", "did not say which"), ("longer", "changed")],
)
def test_an_answer_for_another_range_is_refused(root, fault, message):
    def meddle(request, status, headers, body):
        if is_range(request):
            stated = headers.pop("Content-Range")
            if fault == "shifted":
                path, asked = root / request.path[1:], {"Range": f"bytes=1-{len(body)}"}
                return file_answer(path, asked)
            if fault == "longer":
                headers["Content-Range"] = stated + "0"
        return None

    with serve(root, meddle=meddle) as server, pytest.raises(refold.RefoldError, match=message):
        refold.open(f"{server.url}/gpt-oss")


def overwrite(path):
    """With other values of the same size, a minute later."""
    data, later = path.read_bytes(), time.time() + 60
    path.write_bytes(data[: len(data) // 2] + data[len(data) // 2 :][::-1])
    os.utime(path, (later, later))


@pytest.mark.parametrize("withheld", ["ETag", "Last-Modified"])
def test_a_file_that_changes_on_the_server_stops_the_job(root, tmp_path, withheld):
    served, ranges = shutil.copytree(root / "gpt-oss", tmp_path / "served"), itertools.count()

    def meddle(request, status, headers, body):
        headers.pop(withheld, None)
        if is_range(request) and next(ranges) == 5:
            overwrite(served / "model.safetensors")

    with serve(served, meddle=meddle) as server, pytest.raises(refold.RefoldError, match="changed"):
        refold.convert(server.url, tmp_path / "out", threads=1)
    assert not (tmp_path / "out").exists()


def test_a_server_that_could_hide_a_change_gets_a_warning(root, tmp_path):
    def meddle(request, status, headers, body):
        return status, {k: v for k, v in headers.items() if k.startswith("Content")}, body

    with serve(root, meddle=meddle) as server:
        report = refold.convert(f"{server.url}/gpt-oss", tmp_path / "out", dry_run=True)
    assert any("no ETag or date" in warning for warning in report.warnings)


def test_a_local_file_that_changes_shows_although_its_date_is_set_back(root, tmp_path):
    path = shutil.copytree(root / "gpt-oss", tmp_path / "model") / "model.safetensors"
    weights, before = refold.open(path), path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of file times is coarse
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(refold.RefoldError, match="changed while"):
        weights["model.norm.weight"][:]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(root, monkeypatch, as_date):
    waits = []
    monkeypatch.setattr(retrying, "pause", waits.append)
    monkeypatch.setattr(retrying, "time", SimpleNamespace(time=lambda: 1e9))

    def meddle(request, status, headers, body):
        if is_range(request) and not waits:
            wait = formatdate(1e9 + 90, usegmt=True) if as_date else "90"
            return 429, {"Retry-After": wait}, b""
        return None

    with serve(root, meddle=meddle) as server:
        assert "model.norm.weight" in refold.open(f"{server.url}/gpt-oss")
    assert waits == [90]


def test_a_wait_of_hours_ends_the_job(root):
    def meddle(request, status, headers, body):
        return (503, {"Retry-After": "7200"}, b"") if is_range(request) else None

    with serve(root, meddle=meddle) as server, pytest.raises(refold.RefoldError, match="120 min"):
        refold.open(f"{server.url}/gpt-oss")


def test_a_thread_stops_waiting_when_its_job_ends(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_WAIT", 3600)
    tries = []

    def fail():
        tries.append(None)
        raise ConnectionError

    def work(number):
        while not number and not tries:
            time.sleep(0.001)
        return number and retrying.with_retries("file", fail)

    results = ordered_map(work, range(2), 2)
    next(results)
    results.close()
    assert len(tries) == 1


def test_ranks_are_found_on_a_server_that_lists_nothing(root, tmp_path):
    refold.convert(root / "my llama", tmp_path / "meta", to="meta", tp=2)
    with serve(tmp_path) as server:
        assert refold.diff(f"{server.url}/meta", root / "my llama").verdict == "identical"


@pytest.mark.parametrize("missing", [404, 403])
def test_a_forbidden_file_is_named_where_that_differs_from_a_missing_one(root, tmp_path, missing):
    def meddle(request, status, headers, body):
        if request.path.endswith("generation_config.json"):
            return 403, {}, b""
        return (missing, {}, b"") if status == 404 else None

    with serve(root, meddle=meddle) as server:
        options = {"dry_run": True, "accept": "tokenizer"}
        report = refold.convert(f"{server.url}/my llama", tmp_path / "out", **options)
    refusals = [warning for warning in report.warnings if "access was refused" in warning]
    assert ["generation_config.json" in text for text in refusals] == [True] * (missing == 404)
    assert any("only the usual names" in warning for warning in report.warnings)


@pytest.fixture
def s3():
    with serve_s3() as filesystem:
        yield filesystem


def test_s3_gives_the_local_result(root, s3, tmp_path, monkeypatch):
    s3.mkdir("bucket")
    s3.put(f"{root}/", "bucket/models/", recursive=True)
    fetched, request = [], buckets._S3File._request

    def counted(file, start, stop):
        fetched.append(stop - start)
        return request(file, start, stop)

    monkeypatch.setattr(buckets._S3File, "_request", counted)
    for name, flags in TARGETS[::2]:
        fetched.clear()
        refold.convert(root / name, tmp_path / "local", force=True, **flags)
        refold.convert(f"s3://bucket/models/{name}", tmp_path / "remote", force=True, **flags)
        assert contents(tmp_path / "remote") == contents(tmp_path / "local")
        assert 0.9 < sum(fetched) / size_of(root / name) <= 1.2
    with pytest.raises(refold.RefoldError, match="not found"):
        refold.open("s3://bucket/absent")


def test_an_s3_object_that_is_overwritten_is_not_mixed(root, s3, tmp_path):
    """Its bucket is named like the end of the file, too."""
    path = shutil.copy(root / "gpt-oss/model.safetensors", tmp_path / "m.safetensors")
    s3.mkdir("safetensors")
    s3.put(str(path), "safetensors/m.safetensors")
    weights = refold.open("s3://safetensors/m.safetensors")
    *_, last = weights
    overwrite(path)
    s3.put(str(path), "safetensors/m.safetensors")
    with pytest.raises(refold.RefoldError, match="changed while"):
        weights[last][:]
