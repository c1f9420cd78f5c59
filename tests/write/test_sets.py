"""A set as a publisher uses it: one output after another, one mmproj, and one table."""

import json
import os
import shutil
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest

import refold
from refold.write import local_destination
from tests.families import tiny as families
from tests.families import wrapped
from tests.release import inputs
from tests.support import adapters, cli, llama_cpp, mtmd, worker
from tests.support.files import contents

MAP = "version: 1\nrules: [{role: down, type: q8_0}, {type: q4_1}]"


@pytest.fixture(scope="module")
def source(tiny):
    return tiny(
        "llama", num_attention_heads=8, hidden_size=256, intermediate_size=512, num_hidden_layers=1
    )


@pytest.fixture
def on_arrival(monkeypatch):
    def hook(action):
        publish = local_destination.publish
        monkeypatch.setattr(
            local_destination, "publish", lambda *all_: (publish(*all_), action(all_[2]))
        )

    return hook


@pytest.mark.parametrize("when", ["at once", "while the next copies from it"])
def test_an_output_may_be_taken_away_when_it_appears(
    source, tmp_path, on_arrival, monkeypatch, when
):
    options = {"quant": "q4_k_s,q4_k_m,q4_k_l", "verify": True}
    refold.convert(source, tmp_path / "plain" / "m-{quant}.gguf", **options)
    (moved := tmp_path / "moved").mkdir()
    folder, execute, seen = tmp_path / "set", local_destination.execute, []

    def take_away():
        for path in folder.glob("m-*"):
            seen.append(path.name)
            path.rename(moved / path.name)

    if when == "at once":
        on_arrival(lambda _: take_away())
    monkeypatch.setattr(local_destination, "execute", lambda *all_: (take_away(), execute(*all_)))
    refold.convert(source, folder / "m-{quant}.gguf", **options)
    assert seen[:2] == ["m-Q4_K_S.gguf", "m-Q4_K_M.gguf"]
    take_away()
    assert contents(moved) == contents(tmp_path / "plain") and not os.listdir(folder)


def test_a_later_output_with_a_damaged_tokenizer_is_named_and_not_kept(tmp_path, monkeypatch):
    source, execute = families.save("llama", tmp_path / "hf"), local_destination.execute

    def damage(stage, *rest):
        execute(stage, *rest)
        if stage.result.name == "m-Q4_0.gguf":
            data = bytearray(stage.result.read_bytes())
            key = b"tokenizer.ggml.eos_token_id"
            data[data.index(key) + len(key) + 4] ^= 64
            stage.result.write_bytes(data)

    monkeypatch.setattr(local_destination, "execute", damage)
    with pytest.raises(refold.RefoldError, match=r"(?s)m-Q4_0\.gguf: --verify.*tokenizer"):
        refold.convert(source, tmp_path / "set" / "m-{quant}.gguf", quant="q8_0,q4_0", verify=True)
    assert os.listdir(tmp_path / "set") == ["m-Q8_0.gguf"]


def test_a_set_needs_room_for_one_output_at_a_time(source, tmp_path, monkeypatch, on_arrival):
    template, quant = tmp_path / "m-{quant}.gguf", "q8_0,q5_1,q5_0"
    room = refold.convert(source, template, quant="q8_0", dry_run=True).bytes + 100

    def usage(_):
        taken = sum(path.stat().st_size for path in tmp_path.glob("m-*"))
        return namedtuple("Usage", "free")(room - taken)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    done = cli.run("convert", source, template, "--quant", quant)
    assert done.stderr.count("Move each output away when it appears") == 1
    assert done.status == 2 and "Move the finished outputs away" in done.stderr
    (tmp_path / "m-Q8_0.gguf").unlink()
    on_arrival(lambda path: path.unlink())
    assert len(refold.convert(source, template, quant=quant).outputs) == 3


def test_a_rerun_with_one_more_makes_only_that_one(source, tmp_path, on_arrival):
    folder, made = tmp_path / "set", []
    (map_ := tmp_path / "Mine.yaml").write_text(MAP)
    command = ("convert", source, folder / "m-{quant}.gguf", "--verify", "--quant")
    assert cli.run(*command, "q8_0").status == 0
    on_arrival(lambda path: made.append(path.name))
    shown = cli.run(*command, f"q4_0,q8_0,{map_}").stdout
    assert made == ["m-Q4_0.gguf", "m-Mine.gguf"] and len(os.listdir(folder)) == 3
    assert "Wrote 2 outputs" in shown and shown.splitlines()[-2].endswith("close     kept")
    assert cli.run(*command, f"{map_},q4_0").status == 0 and len(made) == 2
    assert cli.run(*command, "q8_0,q4_0", "--force").status == 0 and len(made) == 4


@pytest.mark.parametrize("change", ["options", "source", "map", "output"])
def test_a_rerun_keeps_nothing_that_it_would_not_write(source, tmp_path, change):
    source = shutil.copytree(source, tmp_path / "source")
    (map_ := tmp_path / "map.yaml").write_text(MAP)
    refold.convert(source, template := tmp_path / "set" / "m-{quant}.gguf", quant=[map_])
    edited = {"source": source / "model.safetensors", "output": template.with_name("m-map.gguf")}
    if change in edited:
        edited[change].write_bytes(edited[change].read_bytes()[:-1] + b"\1")
    if change == "map":
        map_.write_text(MAP.replace("down", "gate"))
    before, facts = contents(template.parent), {"rope_theta": 5.0} if change == "options" else {}
    with pytest.raises(refold.RefoldError, match=r"m-map\.gguf: already exists"):
        refold.convert(source, template, quant=["q4_0", map_], set=facts)
    assert contents(template.parent) == before


def test_presets_maps_and_sizes_each_give_the_file_of_their_own_run(source, tmp_path):
    (map_ := tmp_path / "Mine.yaml").write_text(MAP)
    alone = {"Q4_1": {"quant": "q4_1"}, "Mine": {"precision": map_}}
    alone |= {size: {"fit": size} for size in ("5bpw", "0.7MB")}
    for label, options in alone.items():
        refold.convert(source, tmp_path / "alone" / f"m-{label}.gguf", **options)
    flags = ("--quant", f"q4_1,{map_}", "--fit", "5bpw, 0.7 MB", "--json")
    report = cli.run("convert", source, tmp_path / "set" / "m-{quant}.gguf", *flags).json
    assert [output["label"] for output in report["outputs"]] == [*alone]
    assert contents(tmp_path / "set") == contents(tmp_path / "alone")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("m.gguf", {"fit": "1MB,2MB"}, "one output for each size"),
        ("m.gguf", {"fit": "1MB", "quant": "q8_0"}, "both choose the types"),
        ("{quant}.gguf", {}, "nothing fills it in"),
        ("{quant}.gguf", {"quant": "a/map.yaml,b/MAP.yaml"}, "Two outputs would be named"),
        ("{quant}.gguf", {"quant": "q8_0,a.yaml", "precision": "b.yaml"}, "cannot apply"),
        ("{quant}.gguf", {"fit": "1MB,2MB", "save_precision": "x.yaml"}, "saves one choice"),
        ("mmproj-m.gguf", {}, "has no towers"),
    ],
)
def test_a_set_that_cannot_be_meant(source, tmp_path, name, options, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(source, tmp_path / name, **options)
    assert not os.listdir(tmp_path)


def test_a_message_appears_once_and_names_its_outputs_unless_all_have_it(tiny, tmp_path):
    source = tiny(
        "llama", num_attention_heads=8, hidden_size=64, intermediate_size=96, num_hidden_layers=1
    )
    flags = ("--quant", "q8_0,q4_k_m,q2_k", "--verify")
    done = cli.run("convert", source, tmp_path / "m-{quant}.gguf", *flags)
    warnings = done.stderr.splitlines()
    [everywhere] = (line for line in warnings if "no tokenizer" in line)
    [in_two] = (line for line in warnings if "rows of 64" in line)
    assert "(in " not in everywhere and in_two.endswith("(in Q4_K_M, Q2_K)")
    rows = [line.split() for line in done.stdout.splitlines()[-3:]]
    assert [(row[0], row[-1]) for row in rows] == [
        (f"m-{label}.gguf", "close") for label in ("Q8_0", "Q4_K_M", "Q2_K")
    ]
    assert len(done.stdout.splitlines()) == 6 and "lossy" not in done.stdout


@pytest.mark.slow
def test_ten_verified_presets_print_little(smollm, tmp_path):
    quant = "q2_k,q3_k_s,q3_k_m,q3_k_l,iq4_xs,q4_k_s,q4_k_m,q5_k_m,q6_k,q8_0"
    done = cli.run("convert", smollm, tmp_path / "m-{quant}.gguf", "--quant", quant, "--verify")
    assert done.status == 0 and len((done.stdout + done.stderr).splitlines()) <= 25


def test_requantizing_to_a_larger_type_gains_nothing(source, tmp_path):
    refold.convert(source, small := tmp_path / "small.gguf", quant="q4_k_s")
    quant = "q2_k,q4_k_s,q6_k,q8_0,f16"
    report = refold.convert(small, tmp_path / "{quant}.gguf", quant=quant, dry_run=True)
    [warning] = (text for text in report.warnings if "nothing is gained" in text)
    assert warning.endswith("(in Q6_K, Q8_0)")


SETUPS = {name: each for name, each in families.listed("WRAPPED").items() if not each.newer}
_WIDE = SETUPS["gemma3"].config["vision_config"] | {"hidden_size": 96, "intermediate_size": 160}
SETUPS["gemma3"] = replace(
    SETUPS["gemma3"], config=SETUPS["gemma3"].config | {"vision_config": _WIDE}
)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "gemma3")) for n in SETUPS]
)
def test_a_set_has_one_mmproj_which_can_also_be_made_alone_in_q8_0(name, tmp_path):
    setup, folder = SETUPS[name], tmp_path / "set"
    model, options = setup.save(tmp_path / "hf"), {"accept": setup.accept, "verify": True}
    refold.convert(model, tmp_path / "whole.gguf", quant="q8_0", accept=setup.accept)
    report = refold.convert(model, folder / "m-{quant}.gguf", quant="q8_0,f16", **options)
    towers, language = folder / report.outputs[0].files[0]["name"], folder / "m-Q8_0.gguf"
    assert sorted(os.listdir(folder)) == ["m-F16.gguf", "m-Q8_0.gguf", towers.name]
    assert towers.name in ("mmproj-m-F16.gguf", "mmproj-m-BF16.gguf")
    assert language.read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert refold.diff(language, tmp_path / "whole.gguf", bytes=True).passed  # with the towers
    refold.convert(model, folder / "m-{quant}.gguf", quant="q5_0", **options)
    refold.convert(model, narrow := folder / "mmproj-m-Q8_0.gguf", quant="q8_0", **options)
    refold.convert(model, folder / "m-{quant}.gguf", quant="q8_0,f16", force=True, **options)
    assert len(os.listdir(folder)) == 5 and narrow.stat().st_size <= towers.stat().st_size
    ours, wide = (mtmd.embeddings(language, path, setup.sample()) for path in (narrow, towers))
    assert np.linalg.norm(ours - wide) < 0.1 * np.linalg.norm(wide)
    assert llama_cpp.metadata(narrow)["general.file_type"][1] == 7
    assert name != "gemma3" or narrow.stat().st_size < 0.9 * towers.stat().st_size


def test_a_calibrated_merge_with_towers_is_resumed_and_requantized(
    tmp_path, monkeypatch, on_arrival
):
    monkeypatch.setattr("refold.engines.worker_process._starting", worker.in_a_thread)
    model, template = SETUPS["gemma3"].save(tmp_path / "hf"), tmp_path / "set" / "m-{quant}.gguf"
    adapters.train(wrapped.load(model), tmp_path / "adapter")
    (text := tmp_path / "text.txt").write_text(worker.prose(3000), "utf-8")
    options = {"lora": tmp_path / "adapter", "calibrate": text, "tokens": 256, "verify": True}
    options |= {"accept": "update"}

    def stop(path):
        if path.name == "m-Q8_0.gguf":
            raise KeyboardInterrupt

    on_arrival(stop)
    with pytest.raises(KeyboardInterrupt):
        refold.convert(model, template, quant="q8_0,q5_0", **options)
    report = refold.convert(model, template, quant="q8_0,q5_0", **options)
    assert [output.kept for output in report.outputs] == [True, True, False]
    assert any("had calibrated" in note for note in report.notes)
    refold.convert(model, alone := tmp_path / "m-Q5_0.gguf", quant="q5_0", **options)
    assert refold.diff(alone, template.with_name(alone.name), bytes=True).passed
    refold.convert(alone, tmp_path / "again" / "m-{quant}.gguf", quant="q4_0", verify=True)
    assert len(os.listdir(template.parent)) == 3 and len(os.listdir(tmp_path / "again")) == 2


def test_no_part_exceeds_the_limit_and_an_edit_keeps_the_parts(tmp_path):
    inputs.model(source := tmp_path / "source", "llama", num_hidden_layers=3)
    refold.convert(source, tmp_path / "whole.gguf", set={"general.description": "x" * 100_000})
    for limit in range(124_000, 150_000, 2_600):
        plan = refold.convert(
            tmp_path / "whole.gguf", tmp_path / "m.gguf", max_shard_size=limit, dry_run=True
        )
        assert max(file["bytes"] for file in plan.files) <= limit
    refold.convert(tmp_path / "whole.gguf", tmp_path / "old" / "m.gguf", max_shard_size=130_000)
    parts = sorted(os.listdir(tmp_path / "old"))
    first, edited = (tmp_path / folder / parts[0] for folder in ("old", "new"))
    refold.convert(first, edited, set={"general.name": "Mended"}, verify=True)
    assert sorted(os.listdir(edited.parent)) == parts
    assert [contents(edited.parent / n) == contents(first.parent / n) for n in parts[1:]] == [
        True
    ] * (len(parts) - 1)
    llama_cpp.run("llama-gguf-split", "--merge", edited, tmp_path / "merged.gguf")
    assert llama_cpp.metadata(tmp_path / "merged.gguf")["general.name"][1] == "Mended"
    with pytest.raises(refold.RefoldError, match=r"the result has 1\. Give DST as m\.gguf"):
        refold.convert(source, tmp_path / parts[0])
    plan = refold.convert(first, tmp_path / "m.gguf", max_shard_size=50_000, dry_run=True)
    assert "Larger than --max-shard-size" in json.dumps(plan.warnings)
