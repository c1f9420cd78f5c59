"""A refusal, `--accept`, and the verdict, as a user sees them."""

import ml_dtypes
import numpy as np
import pytest

import refold
from refold.basics.options import options_of
from refold.model.options import Options
from refold.tensors.notes import Notes
from refold.write import drafting, plan, tiles
from refold.write.options import Run
from tests.release import inputs
from tests.support import cli

LARGE = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`large` has one value that is beyond F16."""
    folder = tmp_path_factory.mktemp("differences")
    inputs.model(folder / "plain", "llama")
    inputs.adapter(folder / "lora", "llama", ("down_proj",))
    inputs.model(folder / "large", "llama")
    path = folder / "large/model.safetensors"
    old = np.asarray(refold.open(path)[LARGE]).tobytes()
    new = np.array([1e5], ml_dtypes.bfloat16).tobytes() + old[2:]
    path.write_bytes(path.read_bytes().replace(old, new))
    return folder


def is_finite(path):
    return all(np.isfinite(np.asarray(t, np.float32)).all() for t in refold.open(path).values())


@pytest.mark.parametrize(
    "flags",
    [
        "--dtype f16",
        "--dtype f16 --lora {}/lora",
        "--to gguf --quant f16",
        "--to gguf --dtype f16",
        "--to mlx --dtype f16",
        "--to meta --tp 2 --dtype f16",
        "--to rtp-llm --dtype f16",
        "--to mlc --quant q0f16",
    ],
)
def test_an_overflow_is_refused_and_the_remedy_works(models, tmp_path, flags):
    command = ("convert", models / "large", tmp_path / "out", *flags.format(models).split())
    refused = cli.run(*command, "--json")
    assert (refused.status, refused.json["accept"]) == (2, ["overflow"])
    assert "--accept overflow" in refused.stderr
    assert not list(tmp_path.iterdir())
    remedy = (
        refused.stderr.partition("BF16 has a wider range than F16: give ")[2]
        .partition(". ")[0]
        .split()
    )
    assert cli.run(*command, *remedy).status == 0
    assert is_finite(tmp_path / "out")


def test_an_overflow_stops_the_job_at_once(models, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 1024)
    sizes, write = [], tiles.write_tile
    monkeypatch.setattr(tiles, "write_tile", lambda *a: (sizes.append(a[2].size), write(*a))[1])
    with pytest.raises(refold.RefoldError, match=LARGE):
        refold.convert(models / "large", tmp_path / "out", dtype="f16", threads=1)
    assert sum(sizes) < 0.7 * (models / "large/model.safetensors").stat().st_size


@pytest.mark.parametrize("accept", [["overflow"], ["window,overflow"], ["overflow", "window"]])
def test_an_accepted_overflow_is_written_and_named(models, tmp_path, accept):
    flags = [word for name in accept for word in ("--accept", name)]
    result = cli.run("convert", models / "large", tmp_path / "out", "--dtype=f16", *flags, "--json")
    assert (result.json["accepted"], result.json["overflows"]) == (["overflow"], 1)
    assert "too large for their new type" in result.stderr
    assert not is_finite(tmp_path / "out")


@pytest.mark.parametrize("name", ["window", "all", "*"])
def test_another_name_accepts_nothing(models, tmp_path, name):
    with pytest.raises(refold.RefoldError, match="--accept overflow") as raised:
        refold.convert(models / "large", tmp_path / "out", dtype="f16", accept=name)
    assert raised.value.accept == ["overflow"]


def test_a_refusal_that_nothing_lifts_offers_no_name(models, tmp_path):
    result = cli.run("convert", models / "plain", tmp_path / "out", "--tp", "2", "--json")
    assert (result.status, list(result.json)) == (2, ["error"])


def with_differences(monkeypatch, record):
    """Have planning find these differences, as a layout would."""
    translate = drafting.translate
    monkeypatch.setattr(
        drafting, "translate", lambda *a, **k: (record(a[1].notes), translate(*a, **k))[1]
    )


def window_and_scale(notes: Notes):
    if not notes.mend("window", "The context is now the window."):
        notes.refuse("window", "The engine ignores the window.")
    notes.refuse("scale", "The engine has another scale.")


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_a_refusal_names_every_difference(models, tmp_path, monkeypatch, dry_run):
    with_differences(monkeypatch, lambda notes: [notes.refuse(x, f"No {x}.") for x in "ab"])
    result = cli.run("convert", models / "plain", tmp_path / "out", "--json", *dry_run)
    assert (result.status, result.json["accept"]) == (2, ["a", "b"])
    assert result.json["error"].splitlines()[:2] == ["No a.", "No b."]
    assert result.json["error"].endswith("--accept a --accept b")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("record", "flags", "verdict"),
    [
        (lambda notes: None, "", "Verified: identical to the source."),
        (lambda notes: None, "--accept window", "Verified: identical to the source."),
        (lambda notes: None, "--layers 0", "with these changes: edited --layers."),
        (lambda notes: notes.mended("scale", "Folded."), "", "with these changes: mended scale."),
        (window_and_scale, "--accept scale", "changes: mended window; accepted scale."),
        (window_and_scale, "--accept scale,window", "changes: accepted window, scale."),
    ],
)
def test_the_verdict_is_identical_only_if_nothing_differs(
    models, tmp_path, monkeypatch, record, flags, verdict
):
    with_differences(monkeypatch, record)
    command = ("convert", models / "plain", tmp_path / "out", "--verify", *flags.split())
    shown = cli.run(*command).stdout
    assert shown.strip().endswith(verdict)
    assert ("No step is lossy" in shown) == ("accepted" not in verdict and "--layers" not in flags)
    report = cli.run(*command, "--force", "--json").json
    assert (report["verified"] == "identical") == ("identical" in verdict)


@pytest.mark.parametrize("value", ["", " "])
@pytest.mark.parametrize(
    "flag", [each.flag for kind in (Options, Run) for each in options_of(kind) if each.metavar]
)
def test_an_empty_value_is_refused(models, tmp_path, flag, value):
    result = cli.run("convert", models / "plain", tmp_path / "out.gguf", flag, value)
    assert (result.status, flag in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("keywords", [{"quant": ","}, {"quant": []}, {"quant": ["q8_0", ""]}])
def test_an_empty_list_of_types_is_refused(models, tmp_path, keywords):
    with pytest.raises(refold.RefoldError, match="--quant has an empty value"):
        refold.convert(models / "plain", tmp_path / "m-{quant}.gguf", **keywords)
