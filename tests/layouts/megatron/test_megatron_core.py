"""megatron-core itself, on four processes: it saves what refold reads, and runs what it writes."""

import pytest

import refold
from tests.layouts.megatron.naming import LLAMA_3, megatron_args, megatron_state
from tests.layouts.megatron.running import load_rank, on_cluster
from tests.support import gpt_oss, models
from tests.support.cli import run
from tests.support.models import assert_same_bits, tensors, torch

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
ETP = "expert_tensor_parallel_size"
BIASED = {"attention_bias": True, "mlp_bias": True}
LLAMA = {**BIASED, "rope_parameters": LLAMA_3, "max_position_embeddings": 16384}
FOUR_LAYERS, EIGHT_HEADS = {"num_hidden_layers": 4}, {"num_attention_heads": 8}
MIXED_LAYERS = {"mlp_only_layers": [0], "norm_topk_prob": False}

# name: (family, its config, the run's arguments, how it saves)
RUNS = {
    "llama, virtual stages": (
        "llama",
        LLAMA | FOUR_LAYERS,
        {TP: 2, PP: 2, "virtual_pipeline_model_parallel_size": 2},
        {},
    ),
    "mistral, uneven stages": (
        "mistral",
        FOUR_LAYERS,
        {TP: 2, PP: 2, "num_layers_in_first_pipeline_stage": 1},
        {"prefix": "model."},
    ),
    "qwen2, tied": ("qwen2", {"tie_word_embeddings": True}, {TP: 2, PP: 2}, {"prefix": "module."}),
    "qwen3, more ranks than groups": ("qwen3", EIGHT_HEADS, {TP: 4}, {"singleton": True}),
    "mixtral, expert ranks": ("mixtral", {}, {TP: 2, EP: 2}, {}),
    "mixtral, grouped": ("mixtral", {}, {TP: 2, EP: 2, "moe_grouped_gemm": True}, {}),
    "qwen3_moe, mixed layers": ("qwen3_moe", MIXED_LAYERS, {PP: 2, EP: 2}, {"singleton": True}),
    "gpt_oss, folded, square": ("gpt_oss", {"intermediate_size": 96}, {TP: 2, EP: 4, ETP: 1}, {}),
}
# name: (family, its config, --tp, --pp)
STARTS = {
    "llama": ("llama", LLAMA | FOUR_LAYERS, 2, 2),
    "mistral": ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, 2, 2),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, 2, 2),
    "qwen3": ("qwen3", {}, 2, 2),
    "qwen3, more ranks than groups": ("qwen3", EIGHT_HEADS, 4, 1),
    "mixtral": ("mixtral", {}, 2, 2),
    "qwen3_moe": ("qwen3_moe", MIXED_LAYERS, 2, 2),
    "gpt_oss": ("gpt_oss", {}, 2, 2),
}
LOCAL = {"transformer_impl": "local"}


@pytest.fixture(scope="module")
def work(tmp_path_factory, tiny):
    folder, jobs = tmp_path_factory.mktemp("megatron-core"), []
    for name, (family, config, changes, saving) in RUNS.items():
        model = models.make_tiny(family, **config)
        args = megatron_args(model.config, params_dtype=torch.bfloat16, **changes)
        job = {"state": megatron_state(model), "args": args, "folder": folder / "runs" / name}
        jobs.append(("train", job | saving))
    sources = {name: tiny(family, **config) for name, (family, config, *_) in STARTS.items()}
    sources["gpt_oss"] = gpt_oss.save_mxfp4(folder / "mxfp4")
    (folder / "starts").mkdir()
    for name, (*_, tp, pp) in STARTS.items():
        start = folder / "starts" / name
        refold.convert(sources[name], start, to="megatron", tp=tp, pp=pp, dtype="f32", set=LOCAL)
        job = {"folder": start, "tokens": models.TOKENS, "result": start / "logits.pt"}
        jobs.append(("forward", job))
    on_cluster(4, jobs, folder)
    return folder


@pytest.mark.parametrize("saved_as", ["torch_dist", "torch"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_converts_to_the_model_it_was_made_from(work, tiny, tmp_path, name, saved_as):
    family, config, *_ = RUNS[name]
    original = tiny(family, **config)
    result = run("convert", work / "runs" / name / saved_as, tmp_path / "hf", "--json")
    assert result.status == 0, result.stderr
    assert_same_bits(tensors(tmp_path / "hf"), tensors(original))
    assert models.config_of(tmp_path / "hf")["model_type"] == family
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(original))
    assert "inferred" not in result.stdout


@pytest.mark.parametrize("name", STARTS)
def test_megatron_core_gives_transformers_logits_from_our_files(work, tiny, name):
    family, config, *_ = STARTS[name]
    reference = tiny(family, **config)
    if family == "gpt_oss":
        plain = models.config_of(work / "mxfp4")
        del plain["quantization_config"]
        reference = models.save(work / "decoded", gpt_oss.decoded(tensors(work / "mxfp4")), plain)
    logits = torch.load(work / "starts" / name / "logits.pt")
    torch.testing.assert_close(logits[..., :200], models.logits(reference), atol=2e-4, rtol=0)


def test_resharding_gives_the_files_that_megatron_core_saves(work, tmp_path):
    saved = work / "runs" / "qwen2, tied"
    refold.convert(saved / "torch_dist", tmp_path / "out", to="megatron", tp=2, pp=2, set=LOCAL)
    files = sorted((saved / "torch/iter_0000020").glob("*/*.pt"))
    assert len(files) == 4
    for file in files:
        ours = tmp_path / "out/release" / file.parent.name / file.name
        ours, theirs = load_rank(ours)["model"], load_rank(file)["model"]
        theirs = {name: t for name, t in theirs.items() if t is not None}
        for name in {"embedding.word_embeddings.weight", "output_layer.weight"} & theirs.keys():
            theirs[name][theirs[name] == 7] = 0  # our padding
        assert_same_bits(ours, theirs)


def test_a_checkpoint_without_arguments_takes_them_from_the_base(work, tiny, tmp_path):
    family, config, *_ = RUNS["gpt_oss, folded, square"]
    source, base = work / "runs/gpt_oss, folded, square/whole", tiny(family, **config)
    with pytest.raises(refold.RefoldError, match="--base"):
        refold.convert(source, tmp_path / "hf")
    refold.convert(source, tmp_path / "hf", base=base)
    assert_same_bits(tensors(tmp_path / "hf"), tensors(base))
    assert torch.equal(models.logits(tmp_path / "hf"), models.logits(base))
