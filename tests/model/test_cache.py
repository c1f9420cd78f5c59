"""The size of a cache against what llama.cpp and mlx-lm allocate, and `--fit --context`."""

import re

import pytest

import refold
from refold.layouts.gguf.layout import LAYOUT as GGUF
from refold.layouts.mlx.layout import LAYOUT as MLX
from refold.model.options import Options
from refold.pipeline.reading import open_source, read_content, start_job
from tests.families import tiny
from tests.support import cli, llama_cpp

# Dense; windowed; latent, kept as it is and expanded; hybrids; layers that reuse keys.
USUAL = ("llama", "gemma3_text", "deepseek_v3", "qwen3_next")
MORE = ("minicpm3", "gpt_oss", "gemma3n_text", "falcon_h1", "nemotron_h", "kimi_linear", "lfm2")
TOKENS = 8000


def save(name, folder):
    return tiny.save(name, folder, **{"max_position_embeddings": TOKENS} if name in USUAL else {})


def cache_of(layout, source):
    return layout.find_cache(read_content(open_source(source, start_job(Options()))))


def allocated(path):
    flags = ("-c", TOKENS, "-n", 1, "-p", "a", "-t", 1, "-no-cnv", "--no-warmup", "-fit", "off")
    log = llama_cpp.complete("-m", path, *flags, "-v").stderr
    return 2**20 * sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", log)))


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(n, marks=pytest.mark.slow) for n in MORE)])
def test_llama_cpp_allocates_as_much(name, tmp_path):
    source, path = save(name, tmp_path / "hf"), tmp_path / "m.gguf"
    refold.convert(source, path)
    assert cache_of(GGUF, source).size(TOKENS) == pytest.approx(allocated(path), rel=0.005)
    if name in USUAL:
        shown = [cli.run("inspect", each, "--json").json["cache_bytes"] for each in (source, path)]
        assert shown == [cache_of(GGUF, source).size(TOKENS)] * 2


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3", "deepseek_v2"])
def test_mlx_lm_allocates_as_much_for_each_token(name, tmp_path):
    from tests.layouts.mlx import engine

    refold.convert(save(name, tmp_path / "hf"), tmp_path / "mlx", to="mlx")
    model, _ = engine.utils.load_model(tmp_path / "mlx")
    model(engine.mx.array([[3]]), cache=(layers := engine.caches.make_prompt_cache(model)))
    growing = [layer for layer in layers if type(layer) is engine.caches.KVCache]
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in growing)
    assert 256 * cache_of(MLX, tmp_path / "hf").bytes_per_token == held > 0


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save("llama", tmp_path_factory.mktemp("cache") / "hf")


def test_the_weights_and_the_cache_fit_together(source, tmp_path):
    report = refold.convert(source, path := tmp_path / "m.gguf", fit="5.5MB", context=TOKENS)
    assert 5.4e6 < path.stat().st_size + allocated(path) <= 5.5e6
    assert any("leaves 4.2 MB for llama.cpp's cache of 8,000 tokens" in n for n in report.notes)
    report = refold.convert(source, tmp_path / "mlx", to="mlx", fit="5.5MB", context=TOKENS)
    assert 5.4e6 < report.bytes + 8192 * 512 <= 5.5e6
    assert "4.2 MB at that context; a further token adds 512 B" in cli.run("inspect", path).stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fit": "4MB"}, r"not go into 4\.0 MB.* includes 4\.2 MB of cache"),
        ({"fit": "5bpw"}, "only to --fit with a size of memory"),
        ({"quant": "q8_0"}, "only to --fit"),
    ],
)
def test_a_context_that_cannot_be_met(source, tmp_path, options, cause):
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(source, tmp_path / "m.gguf", context=TOKENS, **options)


def test_a_cache_that_does_not_follow_from_the_roles_is_not_guessed(tmp_path):
    source = tiny.save("hrm_text", tmp_path / "hf")
    assert cli.run("inspect", source, "--json").json["cache_bytes_per_token"] is None
    with pytest.raises(refold.RefoldError, match="cannot tell the size"):
        refold.convert(source, tmp_path / "m.gguf", fit="1GB", context=512)
