"""`s3://` as DST gives the local bytes, and no reader finds a model that is partly there."""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest

import refold
from refold.basics.errors import TransientError
from refold.storage.s3 import Bucket
from tests.release import inputs
from tests.support import cli
from tests.support.files import contents

CHANGES = ("put_", "delete_", "create_", "upload_", "complete_", "abort_")
SHARDED = {"max_shard_size": "400KB"}


def local(source, folder, name, **flags):
    refold.convert(source, folder / name, **flags)
    return contents(folder)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("runs/my model", SHARDED | {"dtype": "f16", "verify": True}),
        ("m-{quant}.gguf", SHARDED | {"quant": "q8_0,f16"}),
        ("meta/", {"to": "meta", "tp": 2}),  # zips, with checksums ahead of their data
        # An index with checksums of other files.
        ("mlc", {"to": "mlc", "quant": "q4f16_1", "set": {"conv_template": "LM"}}),
        ("mlx", {"to": "mlx", "quant": "q4"}),  # codes and scales of the same reads
        ("start", {"to": "megatron", "container": "torch_dist", "verify": True}),
    ],
)
def test_a_bucket_gets_the_local_bytes(source, bucket, tmp_path, name, flags):
    report = refold.convert(source, bucket / name, **flags)
    assert bucket.contents() == local(source, tmp_path, name, **flags)
    assert (report.destination, bucket.uploads()) == (bucket / name, [])


def test_a_merge_goes_from_a_bucket_to_a_bucket_with_no_local_file(bucket, tmp_path, monkeypatch):
    inputs.model(tmp_path / "in/base", "llama")
    inputs.adapter(tmp_path / "in/lora", "llama", ("q_proj",))
    expected = local(tmp_path / "in/base", tmp_path / "local", "out", lora=tmp_path / "in/lora")
    bucket.put(before := contents(tmp_path / "in"))
    shutil.rmtree(tmp_path), tmp_path.mkdir(), monkeypatch.chdir(tmp_path)
    report = refold.convert(bucket / "base", bucket / "out", lora=bucket / "lora")
    assert (bucket.contents(), os.listdir(tmp_path)) == (before | expected, [])
    assert any("of the adapter's update" in note for note in report.notes)


@contextmanager
def requests(before=lambda method, options: None):
    """Yield the list of the requests that change the bucket. `before` may alter or stop each."""
    made, call, lock = [], Bucket._call, threading.Lock()

    def watched(bucket, method, subject, **options):
        if method.startswith(CHANGES):
            with lock:
                before(method, options)
                made.append((method, options))
        return call(bucket, method, subject, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "_call", watched)
        yield made


def killed_at(step, job, kind=CHANGES):
    """To the server, a kill is that no request follows. Return False if the job ended first."""
    steps, dead = itertools.count(), []

    def die(method, options):
        if dead or (method.startswith(kind) and next(steps) == step):
            dead.append(True)
            raise SystemExit

    with suppress(SystemExit), requests(die):
        job()
    return bool(dead)


def opens(files, name, folder):
    """Whether refold reads a model under this name, from a copy of the bucket."""
    shutil.rmtree(folder, ignore_errors=True)
    for key, data in files.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
    for path in folder.glob(name.replace(".gguf", "*.gguf")):
        with suppress(refold.RefoldError):
            return bool(refold.open(path))
    return False


JOBS = {
    "folder": ("out", SHARDED, None),
    "verified over an older": ("out", {"verify": True}, SHARDED | {"container": "torch"}),
    "split over a whole": ("m.gguf", SHARDED, {"dtype": "f32"}),
}


@pytest.mark.parametrize(
    ("case", "moments"),
    [
        ("folder", [("complete_", 4)]),
        ("verified over an older", [("delete_objects", 2)]),
        *(pytest.param(case, None, marks=pytest.mark.slow) for case in JOBS),
    ],
)
def test_a_killed_job_resumes_and_no_partial_model_opens(
    source, new_bucket, tmp_path, case, moments
):
    name, flags, older_flags = JOBS[case]
    expected = local(source, tmp_path / "new", name, **flags)
    older = local(source, tmp_path / "old", name, **older_flags) if older_flags else {}
    assert opens(expected, name, tmp_path / "copy")
    for kind, step in moments or zip(itertools.repeat(CHANGES), itertools.count()):
        (bucket := new_bucket()).put(older)
        job = partial(refold.convert, source, bucket / name, force=bool(older), **flags)
        if not killed_at(step, job, kind):
            assert not moments
            break
        visible = bucket.contents(work=False)
        assert visible in (older, expected) or not opens(visible, name, tmp_path / "copy"), step
        assert visible.items() <= older.items() or visible.items() <= expected.items()
        report = job()
        assert (bucket.contents(), bucket.uploads()) == (expected, []), step
        assert not moments or "Carried on" in " ".join(report.notes)


DIE = """
import itertools, os
from refold.cli.app import main
from refold.storage.s3 import Bucket
from refold.write import plan
from refold.write.bucket import parts

parts.PART_BYTES, plan.TILE_BYTES = 150_000, 40_000
count, send = itertools.count(), Bucket.upload_part
Bucket.upload_part = lambda *all_: os._exit(9) if next(count) == 9 else send(*all_)
main()
"""


def test_a_process_that_died_is_carried_on_without_its_parts_being_sent_again(
    source, bucket, tmp_path
):
    command = [sys.executable, "-c", DIE, "convert", source, bucket / "m.gguf", "--dtype", "f32"]
    assert subprocess.run(command, capture_output=True).returncode == 9
    with requests() as made:
        refold.convert(source, bucket / "m.gguf", dtype="f32")
    assert bucket.contents() == local(source, tmp_path, "m.gguf", dtype="f32")
    sent = sum(len(options["Body"]) for method, options in made if method == "upload_part")
    assert sent < 0.55 * len(bucket.contents()["m.gguf"])


def test_a_set_that_was_killed_between_its_outputs_is_finished(source, bucket, tmp_path):
    job = partial(refold.convert, source, bucket / "m-{quant}.gguf", quant="q8_0,q4_0")
    assert killed_at(1, job, "complete_")
    assert list(bucket.contents(work=False)) == ["m-Q8_0.gguf"]
    with requests() as made:
        job()
    assert not any(method == "upload_part" for method, _ in made)
    assert bucket.contents() == local(source, tmp_path, "m-{quant}.gguf", quant="q8_0,q4_0")
    assert [output.kept for output in job(quant="q8_0,q5_0").outputs] == [True, False]


@pytest.mark.parametrize("change", ["other options", "aborted uploads", "bytes", "permissions"])
def test_earlier_parts_are_kept_only_while_they_hold(source, bucket, tmp_path, change):
    source, flags = shutil.copytree(source, tmp_path / "source"), {"dtype": "f32"}
    path, status = source / "model.safetensors", (source / "model.safetensors").stat()
    assert killed_at(8, partial(refold.convert, source, bucket / "m.gguf", **flags), "upload_")
    if change == "other options":
        flags = {}
    elif change == "aborted uploads":
        (upload,) = bucket.uploads()
        bucket.call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
    elif change == "bytes":
        data = path.read_bytes()
        path.write_bytes(data[:10_000] + bytes(len(data) - 10_000))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    path.chmod(0o600)
    report = refold.convert(source, bucket / "m.gguf", **flags)
    assert ("Carried on" in " ".join(report.notes)) == (change == "permissions")
    assert bucket.contents() == local(source, tmp_path / "local", "m.gguf", **flags)
    assert bucket.uploads() == []


def test_another_job_removes_what_had_half_arrived(source, bucket, tmp_path):
    assert killed_at(4, partial(refold.convert, source, bucket / "out", **SHARDED), "complete_")
    assert bucket.contents(work=False)
    refold.convert(source, bucket / "out", container="torch")
    assert bucket.contents() == local(source, tmp_path, "out", container="torch")
    assert bucket.uploads() == []


def test_verify_reads_what_the_server_has_and_leaves_the_older_result(source, bucket, tmp_path):
    bucket.put(older := local(source, tmp_path, "m.gguf", dtype="f32"))

    def damage(method, options):
        if method == "upload_part" and options["PartNumber"] == 3:
            options["Body"] = bytes(len(options["Body"]))

    with requests(damage):
        result = cli.run("convert", source, bucket / "m.gguf", "--verify", "--force")
    assert (result.status, bucket.contents(), bucket.uploads()) == (1, older, [])


def test_a_later_job_takes_over_and_the_earlier_one_stops(source, bucket, tmp_path):
    upload_part, waiting = Bucket.upload_part, [True]

    def overtaken(*arguments):
        if arguments[3] == 0 and waiting and waiting.pop():
            refold.convert(source, bucket / "m.gguf", quant="q8_0")
        upload_part(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(refold.RefoldError, match="taken it"):
        patch.setattr(Bucket, "upload_part", overtaken)
        refold.convert(source, bucket / "m.gguf")
    assert bucket.contents() == local(source, tmp_path, "m.gguf", quant="q8_0")
    assert bucket.uploads() == []


def test_a_job_that_is_given_up_says_how_to_remove_its_parts(source, bucket):
    """The commands are run here through the same calls that the AWS program makes."""

    def fail(method, options):
        if method == "upload_part" and options["PartNumber"] == 3:
            raise TransientError("No answer.")

    bucket.call("create_multipart_upload", Key="it's out/another program's")
    with requests(fail):
        result = cli.run("convert", source, bucket / "it's out")
    assert (result.status, "Run the same command again" in result.stderr) == (2, True)
    script = bucket.filesystem.cat_file(result.stderr.partition("the commands in ")[2].strip())
    for _, *words in map(shlex.split, script.decode().splitlines()[1:]):
        if words[:3] == ["s3", "rm", "--recursive"]:
            bucket.filesystem.rm(words[3], recursive=True)
        else:
            flags = dict(word.split("=", 1) for word in words[2:])
            assert (words[:2], flags["--bucket"]) == (
                ["s3api", "abort-multipart-upload"],
                bucket.name,
            )
            bucket.call("abort_multipart_upload", Key=flags["--key"], UploadId=flags["--upload-id"])
    assert bucket.contents() == {}
    assert [upload["Key"] for upload in bucket.uploads()] == ["it's out/another program's"]


@pytest.mark.parametrize(
    ("url", "flags", "cause"),
    [
        ("s3://absent/out", (), "there is no bucket absent"),
        ("s3://{}", (), "s3://BUCKET/NAME"),
        ("s3://{}/a//b", (), "no empty part"),
        ("s3://me:passw0rd@{}/out?token=passw0rd", (), "no password"),
        ("s3://{}/out", ("--ray", "local"), "--ray"),
        ("gs://{}/out", (), "also takes s3://"),
    ],
)
def test_an_impossible_destination_is_refused(source, bucket, url, flags, cause):
    result = cli.run("convert", source, url.format(bucket.name), *flags)
    assert (result.status, cause in result.stderr, "passw0rd" in result.stderr) == (2, True, False)


def test_a_dry_run_changes_nothing(source, bucket):
    with requests() as made:
        assert refold.convert(source, bucket / "out", dry_run=True).files
    assert made == []
