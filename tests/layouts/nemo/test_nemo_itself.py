"""NeMo 2.2.1 loads what refold writes, and refold reads what NeMo saved."""

import json
import subprocess
import sys

import numpy as np
import pytest

import refold
from tests.support import adapters, models, oracles
from tests.support.models import torch

BASES = {
    "llama": ("llama", {}),
    "narrow heads": ("llama", {"head_dim": 10}),
    "no gate": ("arcee", {}),
}
UNEVEN = {
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "layers_to_transform": [1],
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3},
}
CASES = {  # the base, PEFT's config, the layout and the ranks
    "fused": ("llama", {}, "nemo", 1),
    "fused-2": ("narrow heads", {}, "nemo", 2),
    "canonical": ("llama", {}, "nemo-canonical", 1),
    "canonical-2": ("llama", {}, "nemo-canonical", 2),
    "uneven-fused-2": ("llama", UNEVEN, "nemo", 2),
    "uneven-canonical": ("llama", UNEVEN, "nemo-canonical", 1),
    "no-gate-2": ("no gate", {}, "nemo", 2),
    "no-gate-attention": ("no gate", {"target_modules": ["k_proj"]}, "nemo-canonical", 1),
}
REFUSED = {
    "gate": ("no gate", {}, "nemo-canonical", 1),
    "heads": ("narrow heads", {}, "nemo-canonical", 1),
}
RECORDED = ["nemo-1", "nemo-2", "nemo-2-sel", "canonical-1", "canonical-2"]


@pytest.fixture(scope="module")
def recorded():
    return oracles.file(oracles.REAL.parent / "recorded" / "nemo")


def prompt(recorded):
    return [models.config_of(recorded, "prompt.json")["tokens"]]


def assert_near(actual, expected):
    actual, expected = (np.asarray(x).reshape(-1, x.shape[-1]) for x in (actual, expected))
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def judged(tiny, recorded, tmp_path_factory):
    """The folder in which NeMo has loaded every archive, and PEFT's logits for each."""
    oracles.file(oracles.ROOT / ".oracles" / "nemo" / "nemo")
    folder, cases, expected = tmp_path_factory.mktemp("nemo"), [], {}

    def add(name, source, base, tokens, tp, **options):
        archive = folder / f"{name}.nemo"
        refold.convert(source, archive, base=base, tp=tp, **options)
        cases.append({"base": str(base), "archive": str(archive), "tp": tp, "tokens": tokens[0]})

    for name, (kind, config, layout, tp) in (CASES | REFUSED).items():
        base = tiny(BASES[kind][0], dtype="float32", **BASES[kind][1])
        expected[name] = models.logits(adapters.train(base, folder / name, **config))
        assert not torch.allclose(expected[name], models.logits(base), atol=0.01)
        if name in REFUSED:
            with pytest.raises(refold.RefoldError, match=f"{name}.*--to nemo"):
                refold.convert(folder / name, folder / "no.nemo", base=base, to=layout)
        accept = ["variant"] * (name in REFUSED)
        add(name, folder / name, base, models.TOKENS, tp, to=layout, accept=accept)
    for name in RECORDED:  # to the other variant and the other number of ranks
        layout, tp = "nemo-canonical" if "nemo" in name else "nemo", 2 if "1" in name else 1
        add(
            f"was-{name}",
            recorded / f"{name}.nemo",
            recorded / "base",
            prompt(recorded),
            tp,
            to=layout,
        )
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.layouts.nemo.judge", folder / "cases.json"]
    done = subprocess.run(command, cwd=oracles.ROOT, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:].decode()
    return folder, expected


@pytest.mark.parametrize("name", CASES)
def test_nemo_gives_pefts_logits(judged, name):
    folder, expected = judged
    assert_near(np.load(folder / f"{name}.npy"), expected[name])


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused_does_not_load(judged, name):
    assert (judged[0] / f"{name}.txt").exists()


@pytest.mark.parametrize("name", RECORDED)
def test_nemos_own_archive_in_another_form_computes_the_same(judged, recorded, name):
    assert_near(np.load(judged[0] / f"was-{name}.npy"), np.load(recorded / f"{name}-logits.npy"))


@pytest.mark.parametrize("name", RECORDED)
def test_peft_and_a_merge_give_the_logits_that_nemo_gave(recorded, tmp_path, name):
    archive, base, tokens = recorded / f"{name}.nemo", recorded / "base", prompt(recorded)
    refold.convert(archive, tmp_path / "peft")
    refold.convert(base, tmp_path / "merged", lora=archive, dtype="f32")
    for model in (adapters.loaded(base, tmp_path / "peft"), tmp_path / "merged"):
        assert_near(models.logits(model, tokens), np.load(recorded / f"{name}-logits.npy"))
