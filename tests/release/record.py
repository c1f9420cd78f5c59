"""Records what release 0.1.0 offered and wrote. Run it with that source, after adding a job:

git archive e8dad05 src | tar -x -C OLD
PYTHONPATH=OLD/src python -m tests.release.record
"""

import tempfile
from pathlib import Path

import refold
from tests.release import digests, inputs, interface
from tests.release.jobs import JOBS, STORED, Outputs

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def write_stored(folder):
    """The checkpoints of `stored/`, whose facts test_stored.py expects back."""
    inputs.model(folder / "mistral", "mistral", tokenizer=True, num_hidden_layers=1, **SMALL)
    inputs.model(folder / "phi3", "phi3", num_hidden_layers=1, sliding_window=128, **SMALL)
    inputs.model(folder / "llama", "llama", num_hidden_layers=1, **SMALL)
    refold.convert(folder / "mistral", STORED / "model.gguf", quant="q4_0", force=True)
    refold.convert(STORED / "model.gguf", STORED / "codebook", to="codebook", force=True)
    refold.convert(folder / "phi3", STORED / "mlc", to="mlc", quant="q4f16_1", force=True)
    refold.convert(folder / "llama", STORED / "acme", to=STORED / "acme.yaml", force=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        write_stored(Path(name, "stored"))
        outputs = Outputs(Path(name))
        digests.save({job: digests.digests(outputs.path(job).parent) for job in JOBS})
        lines = sorted(interface.offered(outputs))
        (digests.HERE / "interface.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
