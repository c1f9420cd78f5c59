"""As `calibration`, on a mixture of experts and on a model of 1.7B."""

from benchmarks.suites.calibration import IN_GGUF, compare

PRESETS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": ("q4_k_m", "iq3_m"),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("q4_k_m", "q3_k_m"),  # a grid type takes much longer
}


def run():
    for name, presets in PRESETS.items():
        yield from compare(name, presets, IN_GGUF, [])
