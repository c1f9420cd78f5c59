"""The route that the error names for an architecture that llama.cpp knows and refold does not."""

import shlex

from refold.catalog import family_named
from tests.families import tiny
from tests.support import cli, llama_cpp, models


def test_llama_cpps_converter_and_then_refold_give_llama_quantizes_file(tmp_path, monkeypatch):
    assert family_named("maincoder") is None
    folder = tiny.save("qwen3", tmp_path / "hf")  # Maincoder has the same tensors
    other = {"model_type": "maincoder", "architectures": ["MaincoderForCausalLM"]}
    models.save(folder, models.tensors(folder), models.config_of(folder) | other)
    monkeypatch.chdir(tmp_path)

    refused = cli.run("convert", folder, "model.gguf", "--quant", "q4_k_m")
    first, second = (shlex.split(line) for line in refused.stderr.strip().splitlines()[-2:])
    assert first[:-1] == [
        "python",
        "convert_hf_to_gguf.py",
        "FOLDER",
        "--outtype",
        "bf16",
        "--outfile",
    ]
    whole = llama_cpp.convert(
        folder, tmp_path / first[-1], "bf16", pre="llama-bpe", raw_config=True
    )
    assert cli.run(*second[1:], "--verify").status == 0

    ours = tmp_path / second[3]
    llama_cpp.assert_same_tensors(ours, llama_cpp.quantize(whole, tmp_path / "q.gguf", "q4_k_m"))
    _, logits = llama_cpp.logits(ours, tiny.PROMPT)
    assert logits.std() > 0
    assert "convert_hf_to_gguf" not in cli.run("convert", ours, "back").stderr
