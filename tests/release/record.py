"""Records what release 0.2.0 added to 0.1.0. Run it with that source, after adding a job:

    git archive ffb988e src | tar -x -C OLD
    PYTHONPATH=OLD/src python -m tests.release.record

The records of 0.1.0 (e8dad05) are final. Corrections 001 to 003 lead from them to what 0.2.0 wrote.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

import refold
from tests.release import digests, inputs, interface
from tests.release.jobs import JOBS, STORED, Outputs

EARLIER, RELEASE = "0.1.0", "0.2.0"
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
SMALL |= {"num_hidden_layers": 1}
ONE_BLOCK_WIDE = SMALL | {"hidden_size": 256, "intermediate_size": 32, "head_dim": 8}


def write_stored(outputs, stored):
    """Write the checkpoints whose facts test_stored.py expects back."""
    inputs.model(Path("model"), "mistral", tokenizer=True, **SMALL)
    inputs.model(Path("phi3"), "phi3", sliding_window=128, **SMALL)
    inputs.model(Path("qwen3"), "qwen3", **SMALL)
    inputs.model(Path("student"), "llama", tie_word_embeddings=True, **ONE_BLOCK_WIDE)
    inputs.imatrix(Path("student.dat"), layers=1, hidden=256, ff=32, heads=32)
    inputs.qwen3_with_head(Path("embedder"), "Model", **SMALL)
    inputs.qwen3_with_head(Path("scorer"), "ForSequenceClassification", **SMALL)
    inputs.outlined(Path("vision"), "small_smolvlm")
    for name in ("model", "embedder", "scorer", "vision"):
        refold.convert(name, stored / f"{name}.gguf", quant="q4_0", force=True)
    weighted = {"quant": "iq2_xs", "imatrix": "student.dat", "force": True}
    refold.convert("student", stored / "student.gguf", **weighted)
    refold.convert(stored / "student.gguf", stored / "codebook", to="codebook", force=True)
    refold.convert("phi3", stored / "mlc", to="mlc", quant="q4f16_1", force=True)
    refold.convert("qwen3", stored / "acme", to=stored / "acme.yaml", force=True)
    fit = {"fit": "3bpw", "imatrix": outputs.path("thin.dat"), "dry_run": True}
    refold.convert(outputs.path("thin"), "fit.gguf", **fit).save_precision(stored / "fitted.yaml")


def main():
    earlier, target = digests.RECORDED / EARLIER, digests.RECORDED / RELEASE
    old_jobs = json.loads((earlier / "digests.json").read_text())
    old_lines = set((earlier / "interface.txt").read_text().splitlines())
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as scratch:
        outputs = Outputs(Path(name), accepted={})
        with chdir(scratch):
            write_stored(outputs, STORED / RELEASE)
        added = (job for job in JOBS if job not in old_jobs)
        by_job = {job: digests.digests(outputs.path(job).parent) for job in added}
        digests.save(target / "digests.json", by_job)
        lines = sorted(interface.offered(outputs) - old_lines)
        (target / "interface.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
