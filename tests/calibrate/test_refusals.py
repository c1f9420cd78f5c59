"""What cannot be calibrated is refused with its cause, and leaves nothing behind."""

import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.support import cli, models


@pytest.fixture
def refusal(model, text, tmp_path):
    def run(*flags, source=None, text=text, name="model.gguf", keeps=False):
        (tmp_path / "out").mkdir(exist_ok=True)
        flags = flags if "--quant" in flags else (*flags, "--quant", "q4_0")
        arguments = (source or model("llama"), tmp_path / "out" / name, "--calibrate", text)
        result = cli.run("convert", *arguments, *flags)
        assert result.status == 2 and bool(os.listdir(tmp_path / "out")) == keeps
        return " ".join(result.stderr.split())

    return run


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"Too short a text.", "tokens, and 256 are needed. Give a longer text."),
        ("Some text".encode("utf-16"), "is not text in UTF-8"),
        (b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no `text` field"),
        (b'{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
    ],
)
def test_a_text_that_will_not_do(refusal, tmp_path, data, words):
    (tmp_path / "text").write_bytes(data)
    assert words in refusal(text=tmp_path / "text")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--tokens", 100_000), "100,000 are needed. Give a longer text, or a smaller --tokens"),
        (("--tokens", 8), "from 256 to"),
        (("--quant", "bf16"), "has no effect here"),
        (("--device", "tpu"), "choose cpu or cuda or mps"),
    ],
)
def test_flags_that_will_not_do(refusal, flags, words):
    assert words in refusal(*flags)


def test_a_device_that_is_absent(refusal, monkeypatch):
    monkeypatch.setattr(models.torch.cuda, "is_available", lambda: False)
    assert "finds no cuda device. Give --device cpu" in refusal("--device", "cuda")


def test_types_that_it_does_not_round(refusal):
    assert "has no effect here" in refusal("--quant", "fp8", name="fp8")


def test_the_workers_flags_need_calibrate(model, tmp_path):
    result = cli.run("convert", model("llama"), tmp_path / "model.gguf", "--tokens", 512)
    assert "--tokens applies only to --calibrate" in result.stderr


def test_too_little_memory(refusal, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**30))
    assert "512 inputs of blk.0.ffn_down.weight need about" in refusal()


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model("llama"), tmp_path / "copy")


def test_activations_that_are_not_finite(refusal, copy):
    tensors = models.tensors(copy)
    tensors["model.layers.1.post_attention_layernorm.weight"][3] = float("nan")
    models.save(copy, tensors)
    assert "inputs of model.layers.1.mlp.gate_proj.weight hold a NaN" in refusal(source=copy)


def test_a_model_with_no_tokenizer(refusal, copy):
    for path in copy.glob("*token*"):
        path.unlink()
    assert "has no tokenizer" in refusal("--to", "mlx", "--quant", "q4", source=copy, name="mlx")


def test_a_checkpoints_own_code_never_runs(refusal, copy, tmp_path):
    own = {"model_type": "acme", "auto_map": {"AutoConfig": "acme.Config"}}
    models.save(copy, models.tensors(copy), models.config_of(copy) | own)
    (copy / "acme.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    said = refusal("--quant", "int4", source=copy, name="int4")
    assert "has no model of the type 'acme'" in said and not (tmp_path / "ran").exists()


@pytest.mark.skipif(os.name != "posix", reason="the stand-ins for Python are shell scripts")
@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            f'exec "{sys.executable}" -I -S "$@"',
            'has no torch. Install refold with `pip install ".[',
        ),
        ("echo Hello", "gave no result. Name a Python's executable"),
        ("kill -9 $$", "as happens when memory runs out. The work so far is kept"),
        (None, "cannot be started"),
    ],
)
def test_a_python_that_will_not_do(own_process, refusal, tmp_path, script, words):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
    assert words in refusal("--python", tmp_path / "python", keeps="kept" in words)
