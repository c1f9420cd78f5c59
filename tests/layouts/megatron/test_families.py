"""megatron-core loads each family strictly, on four processes, runs it, and saves it again."""

import shlex

import pytest

import refold
from refold.layouts.megatron import launching
from refold.layouts.megatron.arguments import MEGATRON_LM_NAMES
from refold.spellings.heads import SEQUENCE, TOKEN
from refold.spellings.megatron.specs import UNNAMED_RUNS
from tests.families import heads, tiny
from tests.layouts.megatron import families
from tests.layouts.megatron.running import BRIDGE, load_rank, on_cluster
from tests.support import models, oracles
from tests.support.models import assert_same_bits, tensors, torch

TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
ETP = "expert_tensor_parallel_size"
LOCAL = {"transformer_impl": "local"}
# name: (family, changes to its config, --set)
CASES = {name: (name, {}, {}) for name in families.MEGATRON_CORE} | {
    "deepseek_v3, local spec": ("deepseek_v3", {}, LOCAL),
    "deepseek_v3, whole query": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_parameters": None, "n_group": 1, "topk_group": 1},
        {},
    ),
    "qwen3_5_text, tied": ("qwen3_5_text", {"tie_word_embeddings": True}, {}),
    "deepseek_v3, three layers": ("deepseek_v3", {"num_hidden_layers": 3}, {}),
    "qwen3_5_moe_text, hybrid": ("qwen3_5_moe_text", {}, {"layer_spec": "hybrid"}),
    "nemotron_h, dense": ("nemotron_h", {"hybrid_override_pattern": "M-*-", "with_mtp": False}, {}),
    "qwen2, tied": ("qwen2", {"tie_word_embeddings": True}, LOCAL),
    "qwen3_moe, numbered": ("qwen3_moe", {}, LOCAL | {"non_homogeneous_layers": True}),
    "qwen3_moe, mixed layers": ("qwen3_moe", {"mlp_only_layers": [0]}, LOCAL),
}
# The sizes at which a `torch_dist` is loaded, and the flags of per-rank files. The layout names
# tensors by parts, so each part needs these only once.
LOADS = {n: [{TP: 2, EP if tiny.FAMILIES[f].sparse else PP: 2}] for n, (f, *_) in CASES.items()}
LOADS |= {
    "glm4_moe": [{TP: 2, PP: 2}],
    "qwen3_next": [{TP: 2, PP: 2}],
    "deepseek_v3": [{TP: 2, PP: 2}, {EP: 4}],
    "deepseek_v3, three layers": [{PP: 2, EP: 2, "num_layers_in_first_pipeline_stage": 1}],
    "qwen3_5_text, tied": [{TP: 2}],  # megatron-core cannot save this with several stages
    "qwen3_moe": [{TP: 2, EP: 2}, {PP: 2, EP: 2}],
    "deepseek_v32": [{TP: 2, EP: 2}, {PP: 2, EP: 2}],
    "glm_moe_dsa": [{TP: 2, EP: 2}, {TP: 2, PP: 2, "num_layers_in_first_pipeline_stage": 2}],
    "deepseek_v4": [{EP: 4}, {PP: 2, EP: 2, "num_layers_in_first_pipeline_stage": 2}],
    "nemotron_h": [{TP: 2, EP: 2}, {PP: 2, EP: 2}],
    "nemotron_h, dense": [{TP: 2, PP: 2}],
    "gpt_oss": [{TP: 2, EP: 4, ETP: 1}, {PP: 2, EP: 2}],
}
PER_RANK = {
    "deepseek_v3": {"tp": 2, "ep": 2},
    "deepseek_v3, local spec": {"tp": 2, "pp": 2},
    "qwen3_5_text, tied": {"tp": 2, "pp": 2},
    "deepseek_v3, three layers": {"tp": 2, "pp": 2, "set": {"decoder_last_pipeline_num_layers": 1}},
    "deepseek_v4": {"ep": 4},
    "glm_moe_dsa": {"tp": 2, "ep": 2},
    "nemotron_h": {"tp": 2, "pp": 2},
    "gpt_oss": {"tp": 2, "ep": 4},
    "qwen3_moe": {"pp": 2, "ep": 2},
    "minimax_m2": {"tp": 4},  # more ranks than key/value heads
    "qwen3_next": {"tp": 2, "ep": 2},
}
HEADS = {TOKEN: {TP: 2, EP: 2}, SEQUENCE: {PP: 2, EP: 2}}
RESULTS = [(name, n) for name in CASES for n in range(len(LOADS[name]))]
RESULTS += [(name, "ranks") for name in PER_RANK]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    oracles.file(BRIDGE)  # some layers are its own
    folder, jobs, lines = tmp_path_factory.mktemp("families"), [], {}
    for name, (family, changes, settings) in CASES.items():
        source, start = families.save(family, folder / name / "hf", **changes), folder / name / "in"
        options = {"container": "torch_dist", "max_shard_size": "2MB", "set": settings}
        for note in refold.convert(source, start, to="megatron", **options).notes:
            if note.startswith("Start Megatron-LM"):
                lines[name] = shlex.split(note[note.index("--") :])
        for number, sizes in enumerate(LOADS[name]):
            job = {"folder": start, "sizes": sizes, "result": folder / name / str(number)}
            jobs.append(("resume", job | {"tokens": models.TOKENS}))
        if flags := PER_RANK.get(name):
            ranks = folder / name / "ranks"
            refold.convert(source, ranks, to="megatron", **{"set": settings} | flags)
            job = {"folder": ranks, "tokens": models.TOKENS, "result": ranks / "logits.pt"}
            jobs.append(("forward", job))
    for ending, sizes in HEADS.items():
        source = heads.save("qwen3_moe", ending, folder / ending / "hf")
        options = {"to": "megatron", "dtype": "f32"}
        refold.convert(source, folder / ending / "in", container="torch_dist", **options)
        refold.convert(source, folder / ending / "ranks", tp=2, pp=2, **options)
        for name, job in (("resume", {"sizes": sizes}), ("forward", {})):
            start, result = ("in", "saved") if job else ("ranks", "ranks/logits.pt")
            places = {"folder": folder / ending / start, "result": folder / ending / result}
            jobs.append((name, job | places | {"tokens": models.TOKENS}))
    jobs.append(("parse_flags", {"flags": lines, "result": folder / "flags.pt"}))
    on_cluster(4, jobs, folder)
    return folder


@pytest.mark.parametrize(("name", "result"), RESULTS)
def test_it_gives_the_logits_of_transformers_and_returns_unchanged(work, tmp_path, name, result):
    family, original, saved = CASES[name][0], work / name / "hf", work / name / str(result)
    expected = families.logits(family, original)
    logits = torch.load(saved / "logits.pt")[..., : expected.shape[-1]]
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    refold.convert(saved, tmp_path / "back", experts=families.form_of_experts(original))
    assert_same_bits(tensors(tmp_path / "back"), tensors(original))
    assert torch.equal(families.logits(family, tmp_path / "back"), expected)


@pytest.mark.parametrize("name", [n for n, (family, *_) in CASES.items() if family in UNNAMED_RUNS])
def test_a_run_that_names_no_family_is_read_as_the_same_model(work, tmp_path, name):
    """Only refold's own files have `hf_config` among their arguments."""
    saved = tmp_path / "run"
    (saved / "release").mkdir(parents=True)
    for file in (work / name / "in/release").iterdir():
        if file.name != "common.pt":
            (saved / "release" / file.name).symlink_to(file)
    common = load_rank(work / name / "in/release/common.pt")
    del common["args"].hf_config
    torch.save(common, saved / "release/common.pt")
    result = refold.diff(work / name / "hf", saved)
    assert (result.verdict, result.config) == ("identical", [])


@pytest.mark.parametrize("saved", ["saved", "ranks"])
@pytest.mark.parametrize("ending", HEADS)
def test_a_value_head_gives_the_scores_of_transformers(work, tmp_path, ending, saved):
    original = work / ending / "hf"
    expected = models.logits(heads.load(original))
    scores = torch.load(work / ending / saved / "logits.pt")
    torch.testing.assert_close(
        scores if ending == TOKEN else scores[:, -1], expected, atol=2e-4, rtol=0
    )
    refold.convert(work / ending / saved, tmp_path / "back", dtype="bf16")
    assert_same_bits(tensors(tmp_path / "back"), tensors(original))
    ours, theirs = (heads.load(folder).config for folder in (tmp_path / "back", original))
    assert (ours.architectures, ours.id2label) == (theirs.architectures, theirs.id2label)


def test_layers_that_choose_experts_by_token_stay_in_the_first_stage(tmp_path):
    uneven = {"decoder_first_pipeline_num_layers": 1}
    source = families.save("deepseek_v4", tmp_path / "hf", mlp_layer_types=["hash_moe"] * 3)
    with pytest.raises(refold.RefoldError, match="Only the first stage sees the tokens"):
        refold.convert(source, tmp_path / "out", to="megatron", pp=2, set=uneven)


def test_megatron_lms_parser_reads_each_launch_line_as_the_saved_arguments(work):
    for name, parsed in torch.load(work / "flags.pt").items():
        saved = vars(load_rank(work / name / "in/release/common.pt")["args"])
        stated = {key: saved[key] for key in launching._NOT_RESTORED if saved.get(key)}
        parsed |= {
            theirs: parsed.get(ours)
            for theirs, ours in MEGATRON_LM_NAMES.items()
            if theirs not in parsed
        }
        assert {key: parsed.get(key) for key in stated} == stated, name
