"""`--force` removes an older checkpoint and nothing else, and no older model keeps its name."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import refold
from refold.write import destination, local_destination, publishing
from tests.release import inputs
from tests.support.files import contents

LAYOUTS = ("hf", "gguf", "codebook", "meta", "mistral", "megatron", "rtp-llm", "mlc", "internlm2")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    inputs.model(folder / "old", "llama", tokenizer=True, num_hidden_layers=1)
    inputs.model(folder / "new", "qwen2")
    inputs.adapter(folder / "lora", "llama", ("q_proj",))
    return folder


@pytest.fixture
def old(models):
    return models / "old"


@pytest.fixture
def new(models):
    return models / "new"


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"mine": "{name}"}}')
    return folder


def as_if_saved_elsewhere(folder):
    """The same files, without the sign that refold wrote them."""
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


def assert_refused(source, folder, cause, **flags):
    before = contents(folder.parent)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(source, folder, **{"force": True} | flags)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_is_replaced_but_not_with_a_users_file_in_it(old, new, tmp_path, layout):
    out = tmp_path / "out"
    refold.convert(old, out, to=layout, accept="conv_template")
    as_if_saved_elsewhere(out)
    deepest = max(out.rglob("*"), key=lambda path: len(path.parts)).parent.relative_to(out)
    for name in ("notes.txt", "vocab.xlsx", "eval/scores.json", f"{deepest}/optimizer.pt", ".env"):
        put(out, name)
        assert_refused(new, out, f"not a checkpoint's own .*{Path(name).name}")
        (out / name).unlink()
        shutil.rmtree(out / "eval", ignore_errors=True)
    refold.convert(new, out, force=True)
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]


def test_an_adapter_is_replaced(models, new, tmp_path):
    shutil.copytree(models / "lora", tmp_path / "out")
    assert_refused(new, put(tmp_path / "out", "train.py"), "train.py")
    (tmp_path / "out/train.py").unlink()
    refold.convert(new, tmp_path / "out", force=True)
    assert sorted(contents(tmp_path / "out")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    "names",
    [
        ["config.json"],
        ["params.json", "consolidated_budget.csv"],
        ["model_config.yaml"],
        ["model.safetensors.bak"],
        ["tokenizer.json"],
    ],
)
def test_names_alone_make_no_checkpoint(new, tmp_path, names):
    assert_refused(new, put(tmp_path / "out", *names), "not a checkpoint's own")


def test_a_file_is_not_replaced_by_a_folder(new, tmp_path):
    assert_refused(new, put(tmp_path, "letter.odt") / "letter.odt", "is not a checkpoint")


def test_a_runs_other_steps_and_a_nested_output_survive(old, new, tmp_path):
    run = tmp_path / "run"
    refold.convert(old, run, to="megatron")
    shutil.copytree(run / "release", run / "iter_0000500")
    assert_refused(new, run, "iter_0000500")
    refold.convert(old, tmp_path / "outer")
    refold.convert(old, tmp_path / "outer/inner")
    refold.convert(old, tmp_path / "outer/model.gguf")
    assert_refused(new, tmp_path / "outer", "inner/")
    shutil.rmtree(tmp_path / "outer/inner")
    assert_refused(new, tmp_path / "outer", "model.gguf")


def test_a_carried_file_is_replaced_until_it_is_edited(old, new, tmp_path):
    source, out = put(shutil.copytree(old, tmp_path / "source"), "LICENSE"), tmp_path / "out"
    refold.convert(source, out, to="mlc", accept="conv_template")
    refold.convert(source, out, force=True)
    refold.convert(new, out, force=True)
    assert "LICENSE" not in contents(out)
    refold.convert(source, out, force=True)
    as_if_saved_elsewhere(out)
    refold.convert(source, out, force=True, dtype="f16")  # the result has the same licence
    (out / "LICENSE").write_text((out / "LICENSE").read_text().upper())
    assert_refused(source, out, "LICENSE")


def test_a_damaged_checkpoint_is_replaced_by_one_with_the_same_names(new, tmp_path):
    out = shutil.copytree(new, tmp_path / "out")
    os.truncate(out / "model.safetensors", 1000)
    assert_refused(new, out, "model.safetensors", container="torch")
    refold.convert(new, out, force=True)
    assert refold.diff(new, out).verdict == "identical"


def test_the_source_is_never_replaced(old, tmp_path):
    source = shutil.copytree(old, tmp_path / "all/source")
    (tmp_path / "all/link").symlink_to(source)
    (tmp_path / "links").mkdir()
    for file in source.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    for path in (source, source.parent, source.parent / "link", source / "model.safetensors"):
        assert_refused(source, path, "is, or holds, the source")
    assert_refused(tmp_path / "links", source, "is, or holds, the source")
    assert_refused(old, source, "already exists", force=False)


def test_a_file_that_arrives_during_the_job_survives(old, new, tmp_path, monkeypatch):
    out, execute = tmp_path / "out", local_destination.execute
    refold.convert(old, out)
    with monkeypatch.context() as patch, pytest.raises(refold.RefoldError, match="work so far"):
        patch.setattr(
            local_destination, "execute", lambda *all_: (execute(*all_), put(out, "late.txt"))
        )
        refold.convert(new, out, force=True)
    (out / "late.txt").unlink()
    assert "Carried on" in refold.convert(new, out, force=True).notes[-1]


@pytest.mark.parametrize(("before", "after"), [(None, "1MB"), ("200KB", None), ("200KB", "1MB")])
def test_no_older_gguf_answers_to_the_name(old, new, tmp_path, before, after):
    out = tmp_path / "out/m+1.gguf"
    refold.convert(new, tmp_path / "alone" / out.name, max_shard_size=after)
    refold.convert(old, out, max_shard_size=before)
    others = ("m+1-f16.gguf", "mm1-00001-of-00002.gguf", "m+1.gguf.sha256")
    put(out.parent, *others), put(tmp_path / "alone", *others)
    assert_refused(new, out, "already exists", force=False, max_shard_size=after)
    refold.convert(new, out, force=True, max_shard_size=after)
    assert contents(out.parent) == contents(tmp_path / "alone")


def test_a_split_gguf_is_joined_beside_its_parts(old, tmp_path):
    refold.convert(old, tmp_path / "m.gguf", max_shard_size="200KB")
    parts = contents(tmp_path)
    refold.convert(tmp_path / min(parts), tmp_path / "m.gguf")
    assert contents(tmp_path).items() > parts.items()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize("killed", [False, True])
def test_an_older_result_survives_a_failed_rename(old, new, tmp_path, monkeypatch, name, killed):
    monkeypatch.setattr(publishing, "exchange", lambda a, b: False)
    out, replace = tmp_path / name, os.replace
    refold.convert(old, out, max_shard_size="300KB")
    older = contents(tmp_path)

    def fails_on_arrival(origin, target):
        if Path(target).parent == tmp_path and "replaced" not in Path(origin).parts:
            if killed:  # so that nothing is undone
                patch.setattr(os, "replace", lambda *paths: None)
            raise OSError(errno.EIO, "Input/output error")
        replace(origin, target)

    with monkeypatch.context() as patch, pytest.raises(refold.RefoldError):
        patch.setattr(os, "replace", fails_on_arrival)
        refold.convert(new, out, force=True, max_shard_size="300KB")
    assert (contents(tmp_path).items() > older.items()) != killed
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(local_destination, "execute", interrupt)
        refold.convert(new, out, force=True, max_shard_size="300KB")
    assert contents(tmp_path).items() > older.items()


def interrupt(*arguments):
    raise KeyboardInterrupt


def pretend_mounted(path, monkeypatch):
    table = path.with_name("mountinfo")
    place = str(path).replace(" ", "\\040")
    table.write_text(f"36 35 98:0 /data {place} rw - ext4 /dev/root rw\n")
    monkeypatch.setattr(destination, "_MOUNTS", table)


@pytest.mark.parametrize("reason", ["mount point", "working folder"])
def test_a_folder_that_must_stay_is_filled_in_place(old, new, tmp_path, monkeypatch, reason):
    out = tmp_path / "my volume"
    (out / "lost+found").mkdir(parents=True)
    inode = out.stat().st_ino
    pretend_mounted(out, monkeypatch) if reason == "mount point" else monkeypatch.chdir(out)
    refold.convert(old, out, to="megatron", force=True)
    refold.convert(new, out, force=True, verify=True)
    assert sorted(os.listdir(out)) == ["config.json", "lost+found", "model.safetensors"]
    assert (out.stat().st_ino, refold.diff(new, out).verdict) == (inode, "identical")


def test_a_mounted_file_is_refused_before_any_work(old, new, tmp_path, monkeypatch):
    refold.convert(old, tmp_path / "m.gguf")
    pretend_mounted(tmp_path / "m.gguf", monkeypatch)
    assert_refused(new, tmp_path / "m.gguf", "mount point")
