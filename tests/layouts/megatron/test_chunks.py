import io
import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refold.containers.chunked import Chunk, Chunked
from refold.storage.blob import Blob
from refold.tensors.codec import F32
from tests.support.models import torch


def boxes(data, start, stop, depth):
    """Any tiling that repeated cuts can make, which need not be a grid."""
    axes = [axis for axis in range(len(start)) if stop[axis] - start[axis] > 1]
    if not axes or not depth:
        return [(start, stop)]
    axis = data.draw(st.sampled_from(axes))
    cut = data.draw(st.integers(start[axis] + 1, stop[axis] - 1))
    low, high = ((*ends[:axis], cut, *ends[axis + 1 :]) for ends in (stop, start))
    return boxes(data, start, low, depth - 1) + boxes(data, high, stop, depth - 1)


def indexes(size):
    anywhere = st.lists(st.integers(0, size - 1), min_size=1, max_size=9).map(np.array)
    return anywhere | st.builds(range, st.integers(0, size - 1), st.just(size), st.integers(1, 3))


@given(st.lists(st.integers(1, 5), max_size=4).map(tuple), st.data())
def test_any_part_of_any_tiling_reads_as_the_whole_does(shape, data):
    whole = torch.arange(float(math.prod(shape))).reshape(shape)
    chunks = []
    for start, stop in data.draw(st.permutations(boxes(data, (0,) * len(shape), shape, 3))):
        part, file = (
            whole[tuple(itertools.starmap(slice, zip(start, stop, strict=True)))],
            io.BytesIO(),
        )
        torch.save(part.clone(), file)
        chunks.append(Chunk(start, tuple(part.shape), Blob.holding(file.getvalue())))
    tensor = Chunked(shape, F32, chunks, "tensor")
    rows, cols = data.draw(indexes(tensor.rows)), data.draw(indexes(tensor.cols))
    expected = whole.numpy().reshape(tensor.rows, tensor.cols)[np.ix_(rows, cols)]
    np.testing.assert_array_equal(tensor.read(rows, cols, F32.dtype), expected)
