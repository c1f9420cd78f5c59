"""In a bucket too, `--force` removes an older checkpoint and nothing else."""

import pytest

import refold
from tests.support.files import contents


def assert_refused(source, bucket, name, cause, **flags):
    before = bucket.contents()
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(source, bucket / name, **{"force": True} | flags)
    assert (bucket.contents(), bucket.uploads()) == (before, [])


def test_a_checkpoint_is_replaced_but_not_with_a_users_object_in_it(source, bucket, tmp_path):
    refold.convert(source, tmp_path / "old/out", container="torch")
    neighbours = {"out-2/config.json": b"mine", "out.txt": b"mine", "out/": b""}
    bucket.put(contents(tmp_path / "old") | neighbours | {"out/eval/scores.json": b"{}"})
    assert_refused(source, bucket, "out", "already exists", force=False)
    assert_refused(source, bucket, "out", r"not a checkpoint's own \(eval/scores.json\)")
    bucket.call("delete_object", Key="out/eval/scores.json")
    refold.convert(source, bucket / "out", force=True)
    refold.convert(source, tmp_path / "new/out")
    assert bucket.contents() == contents(tmp_path / "new") | neighbours


def test_an_object_that_refold_wrote_is_replaced_until_it_is_edited(source, bucket, tmp_path):
    refold.convert(source, tmp_path / "licensed")
    (tmp_path / "licensed/LICENSE").write_text("theirs")
    refold.convert(tmp_path / "licensed", bucket / "out")
    refold.convert(source, bucket / "out", force=True)
    assert "out/LICENSE" not in bucket.contents()
    bucket.put({"out/LICENSE": b"THEIRS"})
    assert_refused(tmp_path / "licensed", bucket, "out", "LICENSE")
    bucket.put({"out/LICENSE": b"theirs"})
    refold.convert(tmp_path / "licensed", bucket / "out", force=True)


def test_the_source_is_never_replaced(source, bucket):
    bucket.put({f"all/model/{name}": data for name, data in contents(source).items()})
    for name in ("all", "all/model/", "all/model/model.safetensors"):
        assert_refused(bucket / "all/model", bucket, name, "is, or holds, the source")


def test_an_object_is_not_replaced_by_a_folder(source, bucket):
    bucket.put({"letter": b"mine"})
    assert_refused(source, bucket, "letter", "is not a checkpoint")


def test_no_older_gguf_answers_to_the_name(source, bucket, tmp_path):
    refold.convert(source, tmp_path / "old/m.gguf", max_shard_size="400KB")
    bucket.put(contents(tmp_path / "old") | {"m-f16.gguf": b"mine"})
    assert_refused(source, bucket, "m.gguf", "already exists", force=False)
    refold.convert(source, bucket / "m.gguf", force=True)
    assert sorted(bucket.contents()) == ["m-f16.gguf", "m.gguf"]
