"""Quantized sources on their way into MLX and out of it, judged by the engines on either side."""

import pytest

import refold
from tests.families import tiny
from tests.layouts.mlx import engine
from tests.quantize.releases import quantizers
from tests.support import gpt_oss, llama_cpp, models

IDS = models.TOKENS[0]


@pytest.mark.parametrize("quant", [None, "q4"])
def test_the_experts_of_gpt_oss_move_packed(quant, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    release = gpt_oss.save_mxfp4(tmp_path / "release", **sizes, rope_parameters=yarn)
    report = refold.convert(release, tmp_path / "ours", to="mlx", quant=quant, verify=True)
    assert not [text for text in report.lossy if "MXFP4" in text]
    ours = engine.tensors_in(tmp_path / "ours")
    theirs = dict(engine.flattened(engine.utils.load_model(release)[0].parameters()))
    experts = [name for name in theirs if ".experts." in name]
    assert len(experts) == 2 * 3 * 3
    for name in experts:
        assert (engine.raw(ours[name]) == engine.raw(theirs[name])).all(), name
    refold.convert(tmp_path / "ours" if quant else release, tmp_path / "plain", dtype="f32")
    actual = engine.logits(engine.load(tmp_path / "ours"), IDS)
    assert tiny.error(actual, models.logits(tmp_path / "plain")[0]) < 1e-3
    if not quant:
        refold.convert(tmp_path / "ours", tmp_path / "back")
        models.assert_same_bits(models.tensors(tmp_path / "back"), models.tensors(release))


@pytest.mark.parametrize("reordered", [False, True])
def test_gptq_keeps_its_codes_unless_its_columns_are_reordered(reordered, tiny, tmp_path):
    source = tiny("llama", dtype="float16")
    release, expected = quantizers.save_quantized(
        tmp_path / "gptq",
        source,
        lambda weight: quantizers.gptq(weight, reordered=reordered),
        quantizers.gptq_scheme(desc_act=reordered),
    )
    refold.convert(release, tmp_path / "mlx", to="mlx", verify=True)
    stored, name = engine.tensors_in(tmp_path / "mlx"), "model.layers.1.mlp.down_proj"
    assert (f"{name}.scales" in stored) != reordered
    if not reordered:
        packed = models.tensors(release)
        assert (engine.raw(stored[f"{name}.weight"].T).tobytes()) == models.bytes_of(
            packed[f"{name}.qweight"]
        )
    floats = {key: tensor.float() for key, tensor in expected.items()}
    decoded = models.save(tmp_path / "decoded", floats, models.config_of(source))
    actual = models.torch.tensor(engine.logits(engine.load(tmp_path / "mlx"), IDS))
    models.torch.testing.assert_close(actual, models.logits(decoded)[0], atol=0.02, rtol=0)


def test_gguf_to_mlx_and_back_in_one_command_each(tmp_path):
    source, gguf = tiny.save("qwen3_moe", tmp_path / "hf"), tmp_path / "model.gguf"
    refold.convert(source, tmp_path / "bf16.gguf")
    llama_cpp.quantize(tmp_path / "bf16.gguf", gguf, "q8_0")
    refold.convert(
        gguf, tmp_path / "mlx", to="mlx", quant="q8", set={"group_size": 32}, verify=True
    )
    refold.convert(tmp_path / "mlx", tmp_path / "back.gguf", dtype="f32", verify=True)
    ids, back = llama_cpp.logits(tmp_path / "back.gguf", tiny.PROMPT)
    actual = models.torch.tensor(engine.logits(engine.load(tmp_path / "mlx"), ids))
    assert tiny.error(back, actual) < 1e-3
    assert tiny.error(llama_cpp.logits(gguf, tiny.PROMPT)[1], actual) < 0.15
