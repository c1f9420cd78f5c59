"""`convert --verify` catches a writer that goes wrong, before its output is put in place."""

import pytest

import refold
from refold.compare import verify
from tests.compare.faults import random_llama, save
from tests.support import cli


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tmp_path_factory.mktemp("source"), *random_llama(num_hidden_layers=2))


@pytest.fixture
def damage(monkeypatch):
    """`damage(change)`: `change(path)` runs on the written output just before it is read back."""
    locate = verify.locate
    return lambda change: monkeypatch.setattr(
        verify, "locate", lambda path: (change(path), locate(path))[1]
    )


def edit(file, change):
    data = bytearray(file.read_bytes())
    change(data)
    file.write_bytes(data)


def flip_a_last_bit(folder):
    edit(folder / "model.safetensors", lambda data: data.__setitem__(-4, data[-4] ^ 1))


def change_theta(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace("700000.0", "10000   "))


def spoil_the_header(folder):
    edit(folder / "model.safetensors", lambda data: data.__setitem__(slice(8, 16), bytes(8)))


def lose_a_page(folder):
    edit(folder / "model.gguf", lambda data: data.__setitem__(slice(-20480, -16384), bytes(4096)))


@pytest.mark.parametrize(
    ("flags", "change", "words"),
    [
        ([], flip_a_last_bit, "1 of 76,800 differ"),
        (["--dtype", "f32"], flip_a_last_bit, "1 of 76,800 differ"),
        (["--set", "rope_theta=7e5"], change_theta, "rope_theta: 700000.0 in A, 10000 in B"),
        ([], spoil_the_header, "could not read the output back"),
        (["--to", "gguf", "--quant", "q4_k_m"], lose_a_page, "values"),
    ],
)
def test_a_damaged_output_is_not_kept(source, tmp_path, damage, flags, change, words):
    refold.convert(source, output := tmp_path / "out", dtype="f16")
    old = {file: file.read_bytes() for file in output.iterdir()}
    damage(change)
    result = cli.run("convert", source, output, "--verify", "--force", *flags)
    assert result.status == 1 and words in result.stderr
    assert {file: file.read_bytes() for file in output.iterdir()} == old


def test_an_overflow_fails(tmp_path):
    tensors, config = random_llama(num_hidden_layers=1)
    tensors["model.norm.weight"][5] = 1e6
    source = save(tmp_path / "a", tensors, config)
    with pytest.raises(refold.RefoldError, match=r"model\.norm\.weight: non-finite"):
        refold.convert(source, tmp_path / "b", dtype="f16", accept="overflow", verify=True)
