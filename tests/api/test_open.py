"""`refold.open`, against NumPy's indexing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import refold
from refold.storage.local import LocalFile
from tests.support import dialects
from tests.support.models import bytes_of, save, tensors, torch

CUBE = np.arange(5 * 7 * 300, dtype=np.float32).reshape(5, 7, 300)


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    return refold.open(save(tmp_path_factory.mktemp("cube"), {"cube": torch.tensor(CUBE)}))["cube"]


@given(index=basic_indices(CUBE.shape, allow_newaxis=True))
def test_basic_indexing_is_numpys(cube, index):
    np.testing.assert_array_equal(cube[index], CUBE[index], strict=True)


def test_a_list_selects_rows_and_a_bad_index_raises(cube):
    np.testing.assert_array_equal(cube[[3, 0, 3]], CUBE[[3, 0, 3]])
    with pytest.raises(IndexError):
        cube[5]


def test_a_slice_reads_only_its_bytes(cube, monkeypatch):
    sizes, fill = [], LocalFile._fill
    monkeypatch.setattr(
        LocalFile, "_fill", lambda *arguments: (sizes.append(len(arguments[-1])), fill(*arguments))
    )
    assert cube[1:3, :, :10].nbytes == sum(sizes)


def test_the_mapping_is_read_only_and_has_stored_bytes(tiny):
    weights, expected = refold.open(tiny("llama")), tensors(tiny("llama"))
    assert sorted(weights) == sorted(expected)
    assert weights["lm_head.weight"].packed.tobytes() == bytes_of(expected["lm_head.weight"])
    with pytest.raises(TypeError):
        weights["new"] = None


def test_ranks_are_joined_unless_one_is_asked_for(tiny, tmp_path):
    two = dialects.meta(tiny("llama"), tmp_path / "two", ranks=2)
    whole = torch.load(dialects.meta(tiny("llama"), tmp_path / "one") / "consolidated.00.pth")
    second = torch.load(two / "consolidated.01.pth")
    for weights, expected in (
        (refold.open(two), whole),
        (refold.open(tiny("llama"), to="meta", tp=2), whole),
        (refold.open(two, rank=1), second),
        (refold.open(tiny("llama"), to="meta", tp=2, rank=1), second),
    ):
        assert {name: np.asarray(t).tobytes() for name, t in weights.items()} == {
            name: bytes_of(t) for name, t in expected.items()
        }
    with pytest.raises(refold.RefoldError, match="0 to 1"):
        refold.open(two, rank=2)


def test_the_public_surface_is_small():
    assert all(getattr(refold, name) for name in refold.__all__)
    assert dir(refold) == sorted(
        [
            "ConvertReport",
            "DiffReport",
            "ImatrixReport",
            "LazyTensor",
            "RefoldError",
            "Weights",
            "convert",
            "diff",
            "imatrix",
            "open",
        ]
    )


def test_one_ranks_file_stands_for_a_set_of_folders(tiny, tmp_path):
    refold.convert(tiny("llama"), tmp_path / "run", to="megatron", tp=2)
    one = tmp_path / "run/release/mp_rank_01/model_optim_rng.pt"
    assert refold.diff(one, tiny("llama")).verdict == "identical"
