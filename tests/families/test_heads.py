"""Every decoder without its head, and as a classifier."""

import json

import pytest

import refold
from refold.catalog import family_of
from refold.model.config import with_version_4_keys
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.spellings.gguf.architectures import architectures_of
from refold.spellings.heads import NONE, SEQUENCE, TOKEN, head_roles, variants
from refold.spellings.hf import hf_table
from tests.families import heads, tiny
from tests.support import llama_cpp, models
from tests.support.models import torch, transformers

DECODERS = [name for name in tiny.FAMILIES if name not in tiny.ENCODERS]
AUTO = transformers.models.auto.modeling_auto
CLASSES = {
    NONE: AUTO.MODEL_MAPPING_NAMES,
    SEQUENCE: AUTO.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    TOKEN: AUTO.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
# One for each way in which llama.cpp treats a missing head, and one that it runs as another.
RUN = ["llama", "mistral", "qwen3_moe", "gemma2", "olmo2", "phi", "gpt2"]


@pytest.mark.parametrize("name", DECODERS)
def test_each_class_has_the_names_that_transformers_gives_it(name):
    for ending, stated in ((e, names[name]) for e, names in CLASSES.items() if name in names):
        config = tiny.config_of(name, num_labels=3)
        family = family_of({"model_type": name, "architectures": [stated]})
        assert family is variants(tiny.FAMILIES[name])[ending], stated
        with torch.device("meta"):
            loaded = getattr(transformers, stated)(config)
        model = Model(family, with_version_4_keys(config.to_dict()))
        ends = [key for key in model.possible_keys() if key.role in head_roles(family)]
        ours = {s.name: s.shape for s in slots(hf_table(family), ends, model.geometry, 1)}
        base = "" if ending == NONE else f"{loaded.base_model_prefix}."
        theirs = {n: t.shape for n, t in loaded.state_dict().items() if not n.startswith(base)}
        assert ours == theirs, stated


@pytest.mark.parametrize("name", RUN)
def test_a_base_model_goes_to_llama_cpp_and_comes_back(tmp_path, name):
    folder, gguf = heads.save(name, NONE, tmp_path / "hf"), tmp_path / "model.gguf"
    heads.assert_reshards(folder, tmp_path / "copy", name)
    assert heads.hidden_error(folder, gguf) < heads.BOUND
    refold.convert(gguf, tmp_path / "back", verify=True)
    back, original = heads.load(tmp_path / "back"), heads.load(folder)
    assert type(back) is type(original)
    torch.testing.assert_close(heads.output(back), heads.output(original))
    assert models.tensors(tmp_path / "back").keys() == models.tensors(folder).keys()
    assert refold.diff(folder, gguf).passed
    heads.assert_copies_change_nothing(gguf)


@pytest.mark.parametrize("name", ["llama", "olmo2"])
def test_a_base_model_gets_llama_quantizes_types(tmp_path, name):
    folder, gguf = heads.save(name, NONE, tmp_path / "hf"), tmp_path / "model.gguf"
    refold.convert(folder, gguf)
    heads.assert_types_are_llama_quantizes(folder, gguf)


@pytest.mark.parametrize("ending", [None, NONE])
def test_a_decoder_may_attend_in_both_directions(tmp_path, ending):
    folder = heads.save("qwen2", ending, tmp_path / "hf", is_causal=False)
    assert heads.hidden_error(folder, tmp_path / "model.gguf") < heads.BOUND
    refold.convert(tmp_path / "model.gguf", tmp_path / "back")
    assert models.config_of(tmp_path / "back")["is_causal"] is False
    causal = heads.save("qwen2", ending, tmp_path / "causal")
    assert refold.diff(folder, causal).config == [{"key": "is_causal", "a": False, "b": None}]


def test_an_embedder_may_keep_the_class_of_its_language_model(tmp_path):
    folder = heads.save("qwen3", NONE, tmp_path / "hf")
    config = models.config_of(folder) | {"architectures": ["Qwen3ForCausalLM"]}
    found = models.save(tmp_path / "found", models.tensors(folder), config)
    for source in (folder, found):
        refold.convert(source, source.with_suffix(".gguf"), verify=True)
    llama_cpp.assert_same_tensors(tmp_path / "found.gguf", tmp_path / "hf.gguf")
    lost = {f"model.{name}": tensor for name, tensor in models.tensors(folder).items()}
    with pytest.raises(refold.RefoldError, match=r"lacks lm_head\.weight"):
        refold.convert(models.save(tmp_path / "lost", lost, config), tmp_path / "lost.gguf")


@pytest.mark.parametrize("labels", [heads.LABELS, {"num_labels": 1}], ids=["three", "one"])
def test_llama_cpp_gives_the_probabilities_of_a_qwen3_classifier(tmp_path, labels):
    folder, gguf = heads.save("qwen3", SEQUENCE, tmp_path / "hf", **labels), tmp_path / "m.gguf"
    refold.convert(folder, gguf, dtype="f32", verify=True)
    model = heads.load(folder)
    logits = heads.output(model, heads.ids_of(folder))
    expected = logits.softmax(0) if len(logits) > 1 else logits.sigmoid()
    torch.testing.assert_close(heads.embed(gguf)[: len(logits)], expected, atol=1e-3, rtol=0)
    refold.convert(gguf, tmp_path / "back", verify=True)
    back = heads.load(tmp_path / "back")
    assert back.config.id2label == model.config.id2label
    torch.testing.assert_close(heads.output(back), heads.output(model))
    heads.assert_copies_change_nothing(gguf)
    heads.assert_copies_change_nothing(heads.assert_types_are_llama_quantizes(folder, gguf))


@pytest.mark.parametrize("tied", [True, False])
def test_a_qwen3_reranker_scores_by_yes_against_no(tmp_path, tied):
    folder = heads.save("qwen3", None, tmp_path / "hf", tie_word_embeddings=tied)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Qwen3-Reranker-0.6B\n")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    gguf, answers = tmp_path / "model.gguf", tokenizer.convert_tokens_to_ids(["yes", "no"])
    refold.convert(folder, gguf, dtype="f32", verify=True)
    expected = heads.output(heads.load(folder), heads.ids_of(folder))[-1, answers].softmax(0)
    torch.testing.assert_close(heads.embed(gguf)[:2], expected, atol=1e-3, rtol=0)
    assert refold.diff(folder, gguf).passed
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", "f32", pre="llama-bpe")
    llama_cpp.assert_same_tensors(gguf, theirs)
    for key in ("tokenizer.chat_template.rerank", "qwen3.classifier.output_labels"):
        assert llama_cpp.metadata(gguf)[key] == llama_cpp.metadata(theirs)[key]
    refold.convert(theirs, tmp_path / "back")
    scores = heads.output(heads.load(tmp_path / "back"), heads.ids_of(folder))
    torch.testing.assert_close(scores.softmax(0), expected)


@pytest.mark.parametrize("ending", [NONE, SEQUENCE, TOKEN])
def test_other_layouts_refuse_another_head(tmp_path, ending):
    folder = heads.save("llama", ending, tmp_path / "hf")
    for layout in (
        "meta",
        "mistral",
        "yi",
        "mlc",
        "rtp-llm",
        "megatron" if ending == NONE else "gguf",
    ):
        with pytest.raises(refold.RefoldError, match=r"cannot|needs|no place"):
            refold.convert(folder, tmp_path / "out", to=layout)


@pytest.mark.parametrize(("name", "ending"), [("qwen3_moe", TOKEN), ("gpt2", SEQUENCE)])
def test_critics_and_reward_models_keep_their_head(tmp_path, name, ending):
    folder = heads.save(name, ending, tmp_path / "hf", num_labels=1)
    heads.assert_reshards(folder, tmp_path / "copy", name)
    if tiny.FAMILIES[name].sparse:
        refold.convert(folder, tmp_path / "fused", experts="fused", verify=True)
        assert torch.equal(*(heads.output(heads.load(f)) for f in (tmp_path / "fused", folder)))


def test_the_same_scores_for_a_text_and_for_each_token_differ(tmp_path):
    folder = heads.save("llama", SEQUENCE, tmp_path / "hf")
    changes = {"architectures": ["LlamaForTokenClassification"], "token_classification_bias": False}
    other = models.save(
        tmp_path / "other", models.tensors(folder), models.config_of(folder) | changes
    )
    assert "head" in [difference["key"] for difference in refold.diff(folder, other).config]


def test_a_head_of_its_own_travels_by_name(tmp_path):
    folder = heads.save("llama", SEQUENCE, tmp_path / "hf")
    tensors = {n.replace("score.", "score.0."): t for n, t in models.tensors(folder).items()}
    own = models.save(tmp_path / "own", tensors, models.config_of(folder))
    report = refold.convert(own, tmp_path / "copy", verify=True)
    assert any("lacks score.weight" in warning for warning in report.warnings)
    models.assert_same_bits(models.tensors(tmp_path / "copy"), tensors)


@pytest.mark.parametrize(
    ("stored", "trained", "task"),
    [
        (None, SEQUENCE, "SEQ_CLS"),
        (NONE, TOKEN, "TOKEN_CLS"),
        (SEQUENCE, SEQUENCE, "SEQ_CLS"),
        (NONE, NONE, "FEATURE_EXTRACTION"),
        (None, NONE, "FEATURE_EXTRACTION"),
    ],
)
def test_a_merge_is_pefts(tmp_path, stored, trained, task):
    folder = heads.save("qwen3", stored, tmp_path / "hf")
    options = {"num_labels": 3, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    model = heads.class_of("qwen3", trained).from_pretrained(folder, **options).eval()
    merged = heads.assert_merges_like_peft(folder, model, tmp_path, task)
    if architectures_of(family_of(json.loads((merged / "config.json").read_text()))):
        refold.convert(folder, tmp_path / "base.gguf", dtype="f32")
        options = {"lora": tmp_path / "adapter", "verify": True}
        refold.convert(tmp_path / "base.gguf", tmp_path / "merged.gguf", **options)
        assert refold.diff(merged, tmp_path / "merged.gguf").verdict == "identical"
