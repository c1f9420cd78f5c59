"""The stream of parts, against the file that its pieces make when they are written at offsets."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.containers.output import OutputFile, raw
from refold.write.bucket import parts
from refold.write.plan import Plan

PIECES = st.lists(st.tuples(st.integers(0, 20), st.binary(max_size=60)), max_size=6)


def spread(pieces):
    """Each piece at its offset, after a gap of the size that it comes with."""
    end = 0
    for gap, data in pieces:
        yield end + gap, data
        end += gap + len(data)


@given(PIECES, PIECES, st.integers(1, 50), st.integers(2, 30), st.data())
def test_parts_from_any_number_on_are_the_rest_of_the_file(segments, patches, part, tile, data):
    segments, patches = list(spread(segments)), list(spread(patches))
    size = max((at + len(piece) for at, piece in segments + patches), default=0)
    expected = bytearray(size)
    for at, piece in segments + patches:
        expected[at : at + len(piece)] = piece
    file = OutputFile("f", size, [raw(at, piece) for at, piece in reversed(segments)])
    first = data.draw(st.integers(0, max(0, size - 1) // part))
    with mock.patch.object(parts, "PART_BYTES", part):
        stream = list(parts.stream_parts(Plan([file], tile_bytes=tile), 0, first, patches, 2, id))
    assert b"".join(each.data for each in stream) == expected[first * part :]
    assert {len(each.data) for each in stream[:-1]} <= {part}
    assert [each.number for each in stream] == [*range(first, first + max(1, len(stream)))]


@pytest.mark.parametrize("size", [1, 80 * 2**30, 10_000 * 2**23 + 1, 5 * 2**40])
def test_parts_keep_to_the_limits_of_s3(size):
    spans = parts.part_spans(size)
    assert (sum(map(len, spans)), len(spans) <= 10_000) == (size, True)
    assert all(5 * 2**20 <= len(span) <= 5 * 2**30 for span in spans[:-1])
