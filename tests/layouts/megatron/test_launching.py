"""What a trainer needs beside the tensors: the launch line, and the keys that it looks up."""

import shlex

import yaml

import refold
from tests.layouts.megatron.naming import megatron_args, megatron_state, stacked
from tests.layouts.megatron.running import save_distributed
from tests.support import models, oracles
from tests.support.cli import run


def launch_line(*arguments):
    notes = run("convert", *arguments, "--to", "megatron", "--json").json["notes"]
    [line] = (note for note in notes if note.startswith("Start Megatron-LM"))
    return line


def test_the_launch_line_states_the_parallel_sizes_and_keeps_their_check(tiny, tmp_path):
    line = launch_line(tiny("llama"), tmp_path / "out", "--tp", 2, "--pp", 2)
    assert "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2" in line
    assert "--ckpt-format torch " in line
    assert "--finetune" not in shlex.split(line)


def test_the_launch_line_names_the_release_that_has_its_flags(tiny, tmp_path):
    assert "0.19 or later" in launch_line(tiny("gpt_oss"), tmp_path / "yarn")
    assert "0.19" not in launch_line(tiny("qwen3"), tmp_path / "plain")


def test_a_run_on_short_samples_does_not_shorten_the_bases_context(tiny, tmp_path):
    """slime saves a placeholder of 4,096."""
    model, base = models.make_tiny("llama"), tiny("llama", max_position_embeddings=40960)
    for length, expected in ((4096, 40960), (65536, 65536)):
        args = megatron_args(model.config, max_position_embeddings=length)
        source = save_distributed(tmp_path / str(length), stacked(megatron_state(model)), args)
        report = refold.convert(source, tmp_path / "hf", base=base, force=True)
        assert ("The base's longer 40960 was kept" in repr(report)) == (length == 4096)
        assert models.config_of(tmp_path / "hf")["max_position_embeddings"] == expected


def test_an_adapters_run_config_has_the_keys_that_megatron_bridge_looks_up(tiny, tmp_path):
    peft, base = oracles.module("peft"), tiny("llama")
    peft.get_peft_model(models.load(base), peft.LoraConfig()).save_pretrained(tmp_path / "peft")
    refold.convert(tmp_path / "peft", tmp_path / "out", to="megatron", base=base)
    config = yaml.safe_load((tmp_path / "out/iter_0000000/run_config.yaml").read_text())
    assert config["model"]["tensor_model_parallel_size"] == 1
    assert config["model"]["pipeline_model_parallel_size"] == 1
    assert (config["checkpoint"]["save_optim"], config["checkpoint"]["save_rng"]) == (False, False)
    report = refold.convert(tmp_path / "peft", tmp_path / "out.nemo", base=base)
    assert any("load_adapters" in warning for warning in report.warnings)
