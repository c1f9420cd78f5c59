"""Many positioned reads in one call."""

import numpy as np

from refold.storage.pread_kernel import read_rows


def test_rows_are_filled_up_to_the_first_that_the_file_lacks(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(100)))
    out = np.zeros((4, 3), np.uint8)
    with (tmp_path / "data").open("rb") as file:
        assert read_rows(file.fileno(), np.array([97, 10, 26, 0]), out) == 4
        assert out.tolist() == [[97, 98, 99], [10, 11, 12], [26, 27, 28], [0, 1, 2]]
        assert read_rows(file.fileno(), np.array([5, 98, 0, 0]), out) == 1
        assert read_rows(file.fileno(), np.array([5, 6, 2**32 + 1, 0]), out) == 2
