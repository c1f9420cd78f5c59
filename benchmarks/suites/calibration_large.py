"""As `calibration`, on a mixture of experts and on a model of 1.7B."""

from benchmarks.suites.calibration import IN_GGUF, compare

MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")


def run():
    for name in MODELS:
        yield from compare(name, ("q4_k_m", "iq3_m"), IN_GGUF, [])
