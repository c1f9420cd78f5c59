import gzip
import io
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.basics.errors import RefoldError
from refold.containers import tar_gzip
from refold.containers.tar import TarFolder
from refold.storage.blob import Blob

DATA = np.random.default_rng(0).integers(0, 16, 3_000_000, np.uint8).tobytes()
LONG = "deep/" + "é" * 120


def archive(files, form=tarfile.PAX_FORMAT, **fields):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            for field, value in fields.items() if name == "odd" else ():
                setattr(member, field, value)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def folder(data):
    return TarFolder(Blob.holding(data, "a.tar"))


def in_two_streams(data):
    return gzip.compress(data[:100_000], 1) + gzip.compress(data[100_000:], 1)


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("packed", [bytes, in_two_streams])
def test_members_are_files(form, packed):
    files = {"./big": DATA, LONG: b"long", "empty": b"", "odd": b""}
    opened = folder(packed(archive(files, form, type=tarfile.LNKTYPE, linkname=LONG)))
    assert opened.names() == ["big", "deep/", "empty", "odd"]
    contents = [opened.open(name).read() for name in ("big", LONG, "empty", "odd")]
    assert contents == [DATA, b"long", b"", b"long"]


def test_a_plain_archive_is_read_in_place():
    blob = Blob.holding(archive({"big": DATA}))
    assert TarFolder(blob).open("big").file is blob.file


def test_gzip_is_read_at_any_place_from_few_marks(monkeypatch):
    monkeypatch.setattr(tar_gzip, "_MOST_MARKS", 4)
    blob, random = (
        Blob.of(tar_gzip.Gunzipped(Blob.holding(in_two_streams(DATA)))),
        np.random.default_rng(1),
    )
    for width in (1, 700, 300_000):
        offsets = random.integers(0, len(DATA) - width, 6)
        expected = [DATA[offset : offset + width] for offset in offsets]
        assert [row.tobytes() for row in blob.gather(offsets, width)] == expected
        assert blob.read(int(offsets[0]), width) == expected[0]


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (archive({"../out": b"x"}), "leads outside"),
        (archive({"/etc/out": b"x"}), "leads outside"),
        (archive({"a/" * 600 + "b": b"x"}), "too long"),
        (archive({"odd": b""}, type=tarfile.SYMTYPE, linkname="elsewhere"), "a link"),
        (archive({"odd": b""}, pax_headers={"comment": "x" * 70_000}), "damaged"),
        (archive({"odd": b""}, pax_headers={"size": "-1024"}), "damaged"),
        (archive({"big": DATA})[:100_000], "truncated"),
        (archive({"a": b"x", "b": b"y"})[:2048], "truncated"),
        (gzip.compress(archive({"big": DATA}), 1)[:-20], "truncated"),
        (gzip.compress(archive({"a": b"x"}))[:-8] + bytes(8), "damaged"),
        (gzip.compress(archive({"a": b"x"})) + gzip.compress(bytes(2**20)) * 200, "over 50 times"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, says):
    with pytest.raises(RefoldError, match=says):
        folder(data)


@given(st.integers(0, 4000), st.binary(min_size=1, max_size=12))
def test_damage_is_refused_or_stays_inside_the_archive(offset, noise):
    data = bytearray(archive({LONG: b"first", "b": b"second"}))
    data[offset : offset + len(noise)] = noise
    try:
        opened = folder(bytes(data))
    except RefoldError as error:
        assert "a.tar" in str(error)
    else:
        assert all(opened.open(name).size <= 6 for name in opened.names() if name[-1] != "/")
