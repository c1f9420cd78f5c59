"""As `calibration`, for MLX's types and for `int4`."""

from benchmarks.suites.calibration import IN_OTHERS, MODEL, compare, mean_line


def run():
    yield from compare(MODEL, ("q3", "q4"), IN_OTHERS, found := [], to="mlx")
    yield from compare(MODEL, ("int4",), IN_OTHERS, found, set={"group_size": 64})
    yield mean_line("MLX and int4", found, IN_OTHERS[0])
