"""A result arrives whole where DST says, and a job killed among its renames can be finished."""

import itertools
import os
import shutil
from functools import partial

import pytest

import refold
from refold.write import local_destination, publishing
from tests.release import inputs
from tests.support.files import contents
from tests.write.killing import is_publishing, killed_at

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SPLIT = {"max_shard_size": "100KB"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("publishing") / "source"
    inputs.model(folder, "llama", num_hidden_layers=1)
    return folder


def visible(folder):
    return {name: data for name, data in contents(folder).items() if "refold-partial" not in name}


def up_to_the_renames(event, arguments):
    return event == "os.rename" and "partial" not in str(arguments[1])


@pytest.mark.parametrize(
    ("name", "flags", "older"),
    [
        ("m.gguf", SPLIT, None),
        ("m.gguf", SPLIT, {}),
        ("m-{quant}.gguf", {"quant": "q8_0,q4_0", "verify": True}, None),
        ("{quant}/m", {"quant": "q0f16,q0f32", "to": "mlc"}, None),
        (".", {"to": "megatron", "pp": 1, "tp": 2}, {"container": "torch"}),
    ],
    ids=["split", "split over a whole", "set", "set of folders", "in place"],
)
def test_the_same_command_finishes_a_job_killed_at_any_rename(
    source, tmp_path, monkeypatch, name, flags, older
):
    out = tmp_path / "out"

    def start_over():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        monkeypatch.chdir(out)
        if older is not None:
            refold.convert(source, name, force=True, **older)

    start_over()
    job = partial(refold.convert, source, name, force=older is not None, **flags)
    job()
    expected, partly_there = contents(out), 0
    for step in itertools.count():
        start_over()
        if not killed_at(step, is_publishing, job):
            break
        partly_there += {} != visible(out) != expected and visible(out).items() < expected.items()
        if visible(out) == expected and not any(out.rglob("receipts.json")):
            break  # all that was left to do was to remove an empty folder
        report = job()
        assert contents(out) == expected, step
        assert all(each.verified for each in report.outputs) or "verify" not in flags
        assert "Carried on" in " ".join(report.notes) or older is not None, step
        assert not any("damaged" in warning for warning in report.warnings)
    assert partly_there


def test_only_the_missing_outputs_are_made(source, tmp_path, monkeypatch):
    job = partial(refold.convert, source, tmp_path / "m-{quant}.gguf")
    assert killed_at(1, up_to_the_renames, partial(job, quant="q8_0,q4_0"))
    first, made, publish = (tmp_path / "m-Q8_0.gguf").stat(), [], local_destination.publish
    monkeypatch.setattr(
        local_destination, "publish", lambda *all_: (made.append(all_[2]), publish(*all_))
    )
    report = job(quant="q5_0,q8_0,q4_0", verify=True)
    assert [path.name for path in made] == ["m-Q5_0.gguf", "m-Q4_0.gguf"]
    assert (tmp_path / "m-Q8_0.gguf").stat().st_ctime_ns == first.st_ctime_ns
    assert [output.verified for output in report.outputs] == ["close"] * 3
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("change", ["other options", "edited output"])
def test_a_receipt_vouches_only_for_the_same_job_and_file(source, tmp_path, change):
    job = partial(refold.convert, source, tmp_path / "m-{quant}.gguf", quant="q8_0,q4_0")
    assert killed_at(1, up_to_the_renames, job)
    if change == "edited output":
        (tmp_path / "m-Q8_0.gguf").write_text("mine")
    before = visible(tmp_path)
    with pytest.raises(refold.RefoldError, match="already exists"):
        job(**{"set": {"rope_theta": 123.0}} if change == "other options" else {})
    assert visible(tmp_path) == before


def test_a_users_file_is_not_taken_back_with_a_half_arrived_result(source, tmp_path):
    job = partial(refold.convert, source, tmp_path / "m.gguf", **SPLIT)
    assert killed_at(1, up_to_the_renames, job)
    (part,) = tmp_path.glob("m-*")
    part.write_text("mine")
    with pytest.raises(refold.RefoldError, match="already exists"):
        job()
    assert part.read_text() == "mine"


def test_an_older_result_comes_back_even_if_the_next_job_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "exchange", lambda a, b: False)
    job = partial(refold.convert, source, tmp_path / "m.gguf", **SPLIT)
    job(dtype="f32")
    older = contents(tmp_path)
    assert killed_at(1, up_to_the_renames, partial(job, force=True))
    assert not older.items() & visible(tmp_path).items()
    with pytest.raises(refold.RefoldError, match="already exists"):
        job()
    assert visible(tmp_path) == older


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
@pytest.mark.parametrize("target", ["9f86d08", "other.nemo"])
def test_the_typed_name_chooses_the_layout_wherever_a_link_leads(source, tmp_path, name, target):
    if name.endswith(".safetensors"):  # only a bare state dict goes to one file
        source = shutil.copy(source / "model.safetensors", tmp_path / "bare.safetensors")
    refold.convert(source, tmp_path / "plain" / name)
    (tmp_path / target).write_text("older")
    (tmp_path / name).symlink_to(target)
    refold.convert(source, tmp_path / name, force=True, verify=True)
    assert (tmp_path / name).is_symlink()
    assert contents(tmp_path / target) == contents(tmp_path / "plain" / name)


def test_a_link_to_a_folder_with_a_layouts_suffix_gets_hf(source, tmp_path):
    (tmp_path / "out").symlink_to("disk.gguf")
    assert refold.convert(source, tmp_path / "out").to_layout == "hf"
    assert sorted(contents(tmp_path / "disk.gguf")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "target", "flags", "cause"),
    [
        ("out", "old.gguf", {}, "link to a file, and the result is a folder"),
        ("m.gguf", "old", {}, "link to a folder, and the result is a file"),
        ("m.gguf", "old.gguf", SPLIT, "another name, and the result is several files"),
    ],
)
def test_a_link_that_cannot_hold_the_result_is_refused(
    source, tmp_path, name, target, flags, cause
):
    refold.convert(source, tmp_path / target)
    (tmp_path / name).symlink_to(target)
    before = contents(tmp_path)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(source, tmp_path / name, force=True, **flags)
    assert contents(tmp_path) == before
