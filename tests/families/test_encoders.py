"""Every encoder, with each of its heads."""

from dataclasses import replace

import pytest

import refold
from refold.model.rows import as_row
from refold.spellings.gguf.architectures import architectures_of
from refold.spellings.heads import NONE, SEQUENCE, variants
from tests.families import heads, tiny
from tests.support import adapters, llama_cpp, models
from tests.support.models import torch

CLASSES = [(name, e) for name in tiny.ENCODERS for e in (None, *variants(tiny.FAMILIES[name]))]
RANKING = [n for n in tiny.ENCODERS if architectures_of(variants(tiny.FAMILIES[n])[SEQUENCE])]
each_encoder = pytest.mark.parametrize("name", tiny.ENCODERS)


@pytest.mark.parametrize(("name", "ending"), CLASSES)
def test_every_class_is_known(tmp_path, name, ending):
    folder = heads.save(name, ending, tmp_path / "hf")
    heads.assert_reshards(folder, tmp_path / "copy", name)


@each_encoder
def test_llama_cpp_computes_the_embeddings_of_a_masked_language_model(tmp_path, name):
    folder, gguf = heads.save(name, None, tmp_path / "hf"), tmp_path / "model.gguf"
    assert heads.hidden_error(folder, gguf) < heads.BOUND
    report = refold.diff(folder, gguf)
    assert report.passed
    assert any("language head was not compared" in warning for warning in report.warnings)


@each_encoder
def test_it_comes_back_and_quantizes(tmp_path, name):
    folder, gguf = heads.save(name, NONE, tmp_path / "hf"), tmp_path / "model.gguf"
    assert refold.convert(folder, gguf, verify=True).warnings == []
    refold.convert(gguf, tmp_path / "back", verify=True)
    # llama.cpp loads no file of this architecture that has a pooler.
    options = {"add_pooling_layer": False} if name == "jina_embeddings_v3" else {}
    back, original = heads.load(tmp_path / "back", **options), heads.load(folder)
    assert type(back) is type(original)
    assert torch.equal(heads.output(back), heads.output(original))
    assert refold.diff(folder, gguf).verdict == "identical"
    heads.assert_copies_change_nothing(gguf)
    heads.assert_copies_change_nothing(heads.assert_types_are_llama_quantizes(folder, gguf))


@pytest.mark.parametrize("name", RANKING)
@pytest.mark.parametrize("labels", [heads.LABELS, {"num_labels": 1}], ids=["three", "one"])
def test_llama_cpp_computes_the_scores(tmp_path, name, labels):
    folder, gguf = heads.save(name, SEQUENCE, tmp_path / "hf", **labels), tmp_path / "model.gguf"
    report = refold.convert(folder, gguf, dtype="f32", verify=True, accept="type_vocab_size")
    model = heads.load(folder)
    expected = heads.output(model, heads.ids_of(folder))
    actual = heads.embed(gguf)[: len(expected)]
    torch.testing.assert_close(actual, expected, atol=heads.BOUND, rtol=0)
    typed = getattr(model.config, "type_vocab_size", 1) > 1
    assert report.accepted == ["type_vocab_size"] * typed
    refold.convert(gguf, tmp_path / "back")
    back = heads.load(tmp_path / "back")
    assert back.config.id2label == model.config.id2label
    torch.testing.assert_close(heads.output(back), heads.output(model))
    if name in ("bert", "modernbert"):
        heads.assert_types_are_llama_quantizes(folder, gguf)


@pytest.mark.parametrize(
    ("name", "ending", "changes", "cause"),
    [
        *((name, SEQUENCE, {}, "no such head") for name in tiny.ENCODERS if name not in RANKING),
        ("bert", SEQUENCE, {}, "gives every token the type 0"),
        ("bert", "ForTokenClassification", {}, "no such head"),
        ("bert", NONE, {"hidden_act": "relu"}, 'would be "gelu"'),
        ("bert", NONE, {"is_decoder": True}, "is_decoder"),
        ("bert", NONE, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("nomic_bert", NONE, {"prenorm": True}, "prenorm"),
        ("modernbert", NONE, {"hidden_activation": "silu"}, 'would be "gelu"'),
        ("modernbert", NONE, {"norm_bias": True}, "no bias on"),
        ("modernbert", SEQUENCE, {"classifier_pooling": "cls"}, "classifier_pooling"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, name, ending, changes, cause):
    folder = heads.save(name, ending, tmp_path / "hf", **changes)
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(folder, tmp_path / "model.gguf")


@each_encoder
def test_an_adapter_of_the_base_model_merges_under_a_head(tmp_path, name):
    folder = heads.save(name, None, tmp_path / "hf")
    heads.assert_merges_like_peft(folder, heads.load(folder).base_model, tmp_path)


@each_encoder
def test_a_classifiers_adapter_merges(tmp_path, name):
    folder = heads.save(name, SEQUENCE, tmp_path / "hf")
    options = {"num_labels": 5, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    model = heads.class_of(name, SEQUENCE).from_pretrained(folder, **options).eval()
    heads.assert_merges_like_peft(folder, model, tmp_path, "SEQ_CLS")


@pytest.mark.parametrize(
    ("name", "ending"), [("bert", NONE), ("roberta", None), ("modernbert", None)]
)
def test_an_adapter_brings_a_classifier(tmp_path, name, ending):
    folder = heads.save(name, ending, tmp_path / "hf")
    model = heads.class_of(name, SEQUENCE).from_pretrained(folder, dtype=torch.float32).eval()
    merged = heads.assert_merges_like_peft(folder, model, tmp_path, "SEQ_CLS")
    options = {"lora": tmp_path / "adapter", "dtype": "f32", "accept": "type_vocab_size"}
    refold.convert(folder, tmp_path / "merged.gguf", **options)
    assert refold.diff(merged, tmp_path / "merged.gguf").verdict == "identical"


def test_a_pooler_that_was_random_in_training_is_refused(tmp_path):
    folder = heads.save("bert", None, tmp_path / "hf")
    model = heads.class_of("bert", SEQUENCE).from_pretrained(folder)
    adapters.train(model, tmp_path / "peft", target_modules=["query"], task_type="SEQ_CLS")
    with pytest.raises(refold.RefoldError, match=r"pooler weight.*random values"):
        refold.convert(folder, tmp_path / "out", lora=tmp_path / "peft")


def rewritten(folder, target, rename, **config):
    tensors = {new: t for name, t in models.tensors(folder).items() if (new := rename(name))}
    return models.save(target, tensors, models.config_of(folder) | config)


def _tensorflow(name):
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("Norm.bias", "Norm.beta")


@pytest.mark.parametrize(
    ("ending", "rename", "config"),
    [
        (None, _tensorflow, {}),
        (NONE, _tensorflow, {}),
        (NONE, lambda name: f"bert.{name}", {}),
        (NONE, lambda name: name, {"architectures": ["BertForMaskedLM"]}),
        (NONE, lambda name: f"bert.{name}", {"architectures": None}),
        (None, lambda name: name, {"architectures": ["BertForPreTraining"]}),
    ],
)
def test_files_as_they_are_found_give_the_same_gguf(tmp_path, ending, rename, config):
    folder = heads.save("bert", ending, tmp_path / "hf")
    found = rewritten(folder, tmp_path / "found", rename, **config)
    for source in (folder, found):
        refold.convert(source, source.with_suffix(".gguf"), verify=True)
    llama_cpp.assert_same_tensors(tmp_path / "found.gguf", tmp_path / "hf.gguf")
    refold.convert(found, tmp_path / "copy", dtype="f32", verify=True)
    assert (
        models.config_of(tmp_path / "copy")["architectures"]
        == models.config_of(found)["architectures"]
    )


@pytest.mark.parametrize(
    ("name", "ending"),
    [("bert", NONE), ("distilbert", NONE), ("roberta", SEQUENCE), ("eurobert", NONE)],
)
def test_a_file_of_llama_cpps_converter_is_the_same_model(tmp_path, name, ending):
    labels = heads.LABELS if ending == SEQUENCE else {}
    folder = heads.save(name, ending, tmp_path / "hf", **labels)
    theirs = llama_cpp.convert(folder, tmp_path / "theirs.gguf", "f32", pre="llama-bpe")
    report = refold.diff(folder, theirs)
    assert (report.mismatches, report.only_in_a, report.only_in_b) == ([], [], [])
    refold.convert(theirs, tmp_path / "back")
    back = heads.load(tmp_path / "back", **{"add_pooling_layer": False} if name == "bert" else {})
    torch.testing.assert_close(heads.output(back), heads.output(heads.load(folder)))


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("bert", "attn_sum_norm", "mlp_sum_norm"),
        ("bert", "k", "v"),
        ("nomic_bert", "gate", "up"),
        ("modernbert", "gate", "up"),
        ("modernbert", "embed_norm", "final_norm"),
    ],
)
def test_two_swapped_roles_of_one_shape_fail(monkeypatch, tmp_path, name, one, other):
    [architecture] = architectures_of(variants(tiny.FAMILIES[name])[NONE])
    swap, rows = {one: other, other: one}, {t: as_row(r) for t, r in architecture.table.items()}
    wrong = {t: replace(r, roles=tuple(swap.get(x, x) for x in r.roles)) for t, r in rows.items()}
    monkeypatch.setitem(architecture.__dict__, "table", wrong)
    folder, gguf = heads.save(name, NONE, tmp_path / "hf"), tmp_path / "wrong.gguf"
    refold.convert(folder, gguf, dtype="f32")
    expected = heads.output(heads.load(folder), heads.ids_of(folder)).flatten()
    assert tiny.error(heads.embed(gguf, "--pooling", "none"), expected) > 2 * heads.BOUND
    assert not refold.diff(folder, gguf).passed
