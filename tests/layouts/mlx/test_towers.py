"""Each multimodal model in mlx-vlm against transformers, and against mlx-vlm's own conversion."""

import json
import os
import shutil

import pytest

import refold
from refold.catalog import all_wrappers
from tests.families import tiny, wrapped
from tests.layouts.mlx import engine, vlm
from tests.support import cli, models, oracles
from tests.support.models import torch, transformers

CASES = tiny.listed("MLX_VLM")
IN_CI = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm", "gemma3", "gemma4-audio", "mistral3")


def prepare_inputs(case, folder, config):
    """A text around the sample, and the sample as transformers takes it."""
    setup = case.setup
    processor = getattr(transformers, setup.processor[0]).from_pretrained(folder)
    more = {"sampling_rate": 16000} if setup.hears else setup.options
    inputs = case.inputs(processor([setup.sample()], return_tensors="pt", **more))
    inputs.pop("num_soft_tokens_per_image", None)
    token = config.audio_token_id if setup.hears else config.image_token_id
    start = getattr(config, "vision_start_token_id", 7)
    ids = [3, 26, start, *[token] * case.tokens, 49, 72, 95]
    if case.marks:
        inputs[case.marks] = (torch.tensor([ids]) == token) * (3 if setup.hears else 1)
    return ids, inputs


@pytest.mark.parametrize(
    "name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_a_multimodal_model_both_ways(name, tmp_path):
    case = CASES[name]
    original = case.setup.save(tmp_path / "hf")
    model = wrapped.load(original)
    ids, inputs = prepare_inputs(case, original, model.config)

    def run(model):
        if case.as_run:
            case.as_run(model)
        with torch.no_grad():
            return model(input_ids=torch.tensor([ids]), **inputs).logits[0]

    expected, options = run(model), {"to": "mlx", "accept": case.accept}
    report = refold.convert(original, tmp_path / "f32", dtype="f32", verify=True, **options)
    assert (report.mended, list(report.accepted)) == ([], list(case.accept))
    error = tiny.error(vlm.logits(tmp_path / "f32", ids, case.for_mlx(inputs)), expected)
    assert error < 1e-3

    refold.convert(original, tmp_path / "q4", quant="q4", set={"group_size": 32}, **options)
    vlm.utils.load_model(tmp_path / "q4", lazy=True)

    refold.convert(original, tmp_path / "bf16", **options)
    source = vlm.with_config(original, tmp_path / "bf16", tmp_path / "released", case.as_released)
    theirs = vlm.convert(source, tmp_path / "theirs")
    engine.assert_same_tensors(tmp_path / "bf16", theirs)
    refold.convert(theirs, tmp_path / "back")
    back = run(wrapped.load(tmp_path / "back"))  # 1 + w has lost bits in BF16
    assert tiny.error(vlm.logits(theirs, ids, case.for_mlx(inputs)), back) < 1e-3
    assert refold.diff(original, theirs).passed


def test_every_wrapper_with_a_spelling_is_judged():
    judged = {(case.setup.kind, case.setup.text) for case in CASES.values()}
    assert {(kind.name, text) for kind in all_wrappers() for text in kind.mlx} == judged


@pytest.mark.slow  # MLX takes a minute or two for one image on a CPU
def test_real_smolvlm_names_a_colour_from_our_4_bit_folder(tmp_path):
    source, settings = tmp_path / "hf", tmp_path / "hf" / "preprocessor_config.json"
    released = oracles.hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    shutil.copytree(released, source, copy_function=os.symlink)
    one_tile = json.loads(settings.read_text()) | {"do_image_splitting": False}  # and not 17
    settings.unlink()
    settings.write_text(json.dumps(one_tile))
    refold.convert(source, tmp_path / "q4", to="mlx", quant="q4")
    model, processor = vlm.package.load(str(tmp_path / "q4"))
    model.set_dtype(engine.mx.float32)
    question = "What colour is this image? Answer in one word."
    prompt = vlm.package.apply_chat_template(processor, model.config, question, num_images=1)
    image = oracles.module("PIL.Image").new("RGB", (512, 512), (30, 190, 40))
    answer = vlm.package.generate(model, processor, prompt, [image], max_tokens=3)
    assert "green" in answer.text.lower()


def test_towers_go_between_mlx_and_gguf(tmp_path):
    original = CASES["qwen3_vl"].setup.save(tmp_path / "hf")
    refold.convert(original, tmp_path / "direct", to="mlx")
    refold.convert(tmp_path / "direct", tmp_path / "model.gguf", verify=True)
    assert refold.diff(original, tmp_path / "model.gguf").passed
    refold.convert(tmp_path / "model.gguf", tmp_path / "back", to="mlx", verify=True)
    engine.assert_same_tensors(tmp_path / "back", tmp_path / "direct")
    vlm.utils.load_model(tmp_path / "back", lazy=True)


@pytest.mark.parametrize("options", [{"quant": "mixed_3_6"}, {"fit": "3MB"}])
def test_gemma_3s_head_has_the_codes_and_scales_of_its_embedding(options, tmp_path):
    """mlx-vlm puts the embedding's codes beside the head's own scales."""
    original = CASES["gemma3"].setup.save(tmp_path / "hf")
    refold.convert(original, tmp_path / "ours", to="mlx", verify=True, **options)
    refold.convert(tmp_path / "ours", tmp_path / "copy", to="mlx")
    engine.assert_same_tensors(tmp_path / "copy", tmp_path / "ours")
    tensors = engine.tensors_in(tmp_path / "ours")
    for plane in ("weight", "scales", "biases"):
        ends = (
            tensors[f"language_model.{end}.{plane}"] for end in ("lm_head", "model.embed_tokens")
        )
        assert engine.mx.array_equal(*ends)
    engine.load(tmp_path / "ours")  # mlx-lm runs the same folder on text


def test_a_quantized_tower_is_decoded_and_a_copy_keeps_it(tmp_path):
    case = CASES["smolvlm"]
    original = case.setup.save(tmp_path / "hf")
    refold.convert(original, tmp_path / "ours", to="mlx")
    theirs = vlm.convert(tmp_path / "ours", tmp_path / "theirs", quantize=True, q_bits=8)
    assert "connector.modality_projection.proj.scales" in engine.tensors_in(theirs)
    refold.convert(theirs, tmp_path / "copy", to="mlx")
    engine.assert_same_tensors(tmp_path / "copy", theirs)
    refold.convert(theirs, tmp_path / "back", dtype="f32")
    model = wrapped.load(tmp_path / "back")
    ids, inputs = prepare_inputs(case, original, model.config)
    with torch.no_grad():
        back = model(input_ids=torch.tensor([ids]), **inputs).logits[0]
    assert tiny.error(vlm.logits(theirs, ids, inputs), back) < 1e-3


def test_a_tower_with_other_names_stops_neither_a_copy_nor_text_only(tmp_path):
    refold.convert(CASES["mistral3"].setup.save(tmp_path / "hf"), tmp_path / "odd", to="mlx")
    tensors = {
        n.replace("ln_pre", "first"): t for n, t in engine.tensors_in(tmp_path / "odd").items()
    }
    engine.mx.eval(tensors)
    engine.mx.save_safetensors(str(tmp_path / "odd/model.safetensors"), tensors, {"format": "mlx"})
    refold.convert(tmp_path / "odd", tmp_path / "copy", to="mlx")
    engine.assert_same_tensors(tmp_path / "copy", tmp_path / "odd")
    for target in ("whole", "whole.gguf"):
        with pytest.raises(refold.RefoldError, match="--text-only"):
            refold.convert(tmp_path / "odd", tmp_path / target)
    refold.convert(tmp_path / "odd", tmp_path / "text.gguf", text_only=True)


def test_what_changes_only_images_never_stops_text_only(tmp_path):
    original = CASES["gemma4-clamped"].setup.save(tmp_path / "hf")
    with pytest.raises(refold.RefoldError, match="--accept image_attention"):
        refold.convert(original, tmp_path / "whole", to="mlx")
    refold.convert(original, tmp_path / "text", to="mlx", dtype="f32", text_only=True, verify=True)
    ids = list(range(3, 300, 23))
    expected = models.logits(wrapped.load(original), [ids])[0]
    assert tiny.error(engine.logits(engine.load(tmp_path / "text"), ids), expected) < 1e-4


def test_llama_vision_is_refused_since_mlx_vlm_gets_text_prompts_wrong(tmp_path):
    original, ids = CASES["mllama"].setup.save(tmp_path / "hf"), list(range(3, 300, 23))
    with pytest.raises(refold.RefoldError, match="--accept text_prompts"):
        refold.convert(original, tmp_path / "mlx", to="mlx")
    with pytest.raises(refold.RefoldError, match="no cross-attention"):
        refold.convert(original, tmp_path / "model.gguf")
    refold.convert(original, tmp_path / "mlx", to="mlx", dtype="f32", accept=["text_prompts"])
    expected = models.logits(wrapped.load(original), [ids])[0]
    assert tiny.error(vlm.logits(tmp_path / "mlx", ids, {}), expected) > 0.01


def test_explain_shows_the_towers():
    [tower] = cli.run("explain", "qwen3_vl", "--json").json["towers"]
    names = {each["layout"]: [t["name"] for t in each["tensors"]] for each in tower["layouts"]}
    assert "vision_tower.merger.norm" in names["mlx"] and "v.post_ln" in names["gguf"]
    assert "vision_tower.merger.norm" in cli.run("explain", "qwen3_vl", "--layout", "mlx").stdout
