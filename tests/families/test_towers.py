"""Every multimodal model: its towers in llama.cpp against transformers, and the way back."""

import shutil

import pytest

import refold
from refold.catalog import all_wrappers, multimodal_of
from refold.catalog.towers import described_towers
from refold.model.facts import resolve
from refold.model.model import Model
from refold.spellings.hf import in_hf
from tests.families import checks, test_defaults, tiny, wrapped
from tests.families.newer import library
from tests.support import adapters, llama_cpp, models, mtmd
from tests.support.models import torch, transformers

IDS = list(range(3, 590, 17))
SETUPS = tiny.listed("WRAPPED")
PARTLY_RUN = [kind.name for kind in all_wrappers() if kind.not_run]


class Case:
    def __init__(self, setup, root):
        self.setup, self.root = setup, root
        self.base = {"base": root / "hf"} if setup.kind in PARTLY_RUN else {}
        self.folder, self.gguf = setup.save(root / "hf"), root / "model.gguf"
        self.report = refold.convert(self.folder, self.gguf, verify=True, accept=setup.accept)
        self.model = wrapped.load(self.folder)
        self.embeddings = setup.embeddings(self.model, self.folder)

    def assert_is(self, folder):
        """A folder has this model's weights, and gives its results with its own config."""
        back = wrapped.load(folder)
        torch.testing.assert_close(back.state_dict(), self.model.state_dict(), rtol=0, atol=1e-7)
        torch.testing.assert_close(self.setup.embeddings(back, folder), self.embeddings)
        torch.testing.assert_close(models.logits(back), models.logits(self.model))
        for key in multimodal_of(models.config_of(self.folder)).tokens:
            assert getattr(back.config, key) == getattr(self.model.config, key)


_SLOW = [
    pytest.mark.slow,
    pytest.mark.skipif(not library.JUDGE.exists(), reason="no newer llama.cpp"),
]


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=_SLOW * each.newer) for n, each in SETUPS.items()]
)
def case(request, tmp_path_factory):
    return Case(SETUPS[request.param], tmp_path_factory.mktemp(request.param))


def test_every_wrapper_with_a_tower_is_judged():
    judged = {multimodal_of({"model_type": "gemma3n"})}  # by test_gemma3n_tower.py
    judged |= {multimodal_of(setup.stock_config().to_dict()) for setup in SETUPS.values()}
    assert [
        kind.name
        for kind in all_wrappers()
        if any(tower.spellings("gguf") for tower in kind.towers)
        and not (kind in judged or kind.own_code)
    ] == []


def test_llama_cpp_computes_the_embeddings_and_logits_of_transformers(case):
    path, expected = case.root / "f32.gguf", case.embeddings
    refold.convert(case.folder, path, dtype="f32", accept=case.setup.accept)
    assert case.report.accepted == list(case.setup.accept)
    if case.setup.as_run:
        case.setup.as_run(model := wrapped.load(case.folder))
        expected = case.setup.embeddings(model, case.folder)
        assert tiny.error(expected, case.embeddings[: len(expected)]) > 0.1
    embed = library.tower_embeddings if case.setup.newer else mtmd.embeddings
    actual = embed(path, case.root / "mmproj-f32.gguf", case.setup.sample())
    assert tiny.error(actual[: len(expected)], expected) < checks.BOUND
    ids, logits = (
        (IDS, library.logits(path, IDS, flash=case.setup.text in tiny.listed("NEEDS_FLASH")))
        if case.setup.newer
        else llama_cpp.logits(path, tiny.PROMPT)
    )
    assert tiny.error(logits, models.logits(case.model, [ids])[0]) < checks.BOUND


def test_it_comes_back(case):
    if case.base:
        with pytest.raises(refold.RefoldError, match="--base"):
            refold.convert(case.gguf, case.root / "back")
    refold.convert(case.gguf, case.root / "back", **case.base)
    case.assert_is(case.root / "back")
    assert refold.diff(case.folder, case.gguf).passed != bool(case.base)
    refold.convert(
        case.gguf, case.root / "copy.gguf", accept=case.setup.accept if case.base else ()
    )
    for name in ("", "mmproj-"):
        copy, original = (case.root / f"{name}{stem}.gguf" for stem in ("copy", "model"))
        assert copy.read_bytes() == original.read_bytes()


def test_it_comes_back_from_llama_cpps_own_keys(case, tmp_path):
    """The converter's file, or where it has none refold's without the config that it keeps."""
    theirs = tmp_path / "towers.gguf"
    if case.setup.converter is None:
        mtmd.without_own_keys(case.root / "mmproj-model.gguf", theirs)
    else:
        source = shutil.copytree(case.folder, tmp_path / "source")
        case.setup.converter(source)
        if case.setup.newer:
            library.convert(source, theirs, "--mmproj")
        else:
            llama_cpp.convert(source, theirs, "bf16", "--mmproj")
    refold.convert(case.gguf, tmp_path / "back", mmproj=theirs, **case.base)
    case.assert_is(tmp_path / "back")
    report = refold.diff(case.folder, tmp_path / "back")
    assert report.passed, report.config


def test_the_language_model_stands_alone(case, tmp_path):
    family = tiny.LOADABLE[case.setup.text]
    if "towers" in in_hf(family).assumes or (family.alone and not family.alone.family):
        pytest.skip("transformers has no class for it alone")
    refold.convert(case.folder, tmp_path / "text", text_only=True, verify=True)
    alone = wrapped.load(tmp_path / "text")
    assert type(alone).__name__.endswith("ForCausalLM")
    torch.testing.assert_close(models.logits(alone), models.logits(case.model))


def test_a_merge_is_pefts(case, tmp_path):
    tuned = adapters.train(
        wrapped.load(case.folder),
        tmp_path / "adapter",
        target_modules=case.setup.targets,
        task_type=None,
    )
    options = {"lora": tmp_path / "adapter", "dtype": "f32", "accept": case.setup.accept}
    refold.convert(case.folder, tmp_path / "out.gguf", **options)
    refold.convert(tmp_path / "out.gguf", tmp_path / "merged", **case.base)
    expected = tuned.merge_and_unload()
    assert tiny.error(case.setup.embeddings(expected, case.folder), case.embeddings) > 0.001
    torch.testing.assert_close(
        wrapped.load(tmp_path / "merged").state_dict(), expected.state_dict()
    )


@pytest.mark.parametrize("name", SETUPS)
def test_a_towers_defaults_are_its_classs(name):
    config = SETUPS[name].stock_config()
    text = Model(tiny.LOADABLE["llama"], {})
    sections = [key for key in config.sub_configs if key != "text_config" and getattr(config, key)]
    stock = {key: type(getattr(config, key))().to_dict() for key in sections}
    empty = {key: {"model_type": stock[key]["model_type"]} for key in sections}
    outer = config.to_dict()
    ours, theirs = (described_towers(outer | own, text) for own in (empty, stock))
    assert [(t.maths, t.geometry) for t in ours] == [(t.maths, t.geometry) for t in theirs] != []


@pytest.mark.parametrize("name", [n for n, f in tiny.LOADABLE.items() if f.alone])
def test_a_wrapped_familys_defaults_are_its_classs(name):
    family, stock = tiny.LOADABLE[name], test_defaults.stock_config(name)
    ours, theirs = resolve(family, {}), resolve(family, stock)
    assert (ours.maths, ours.geometry) == (theirs.maths, theirs.geometry)
    known = {*family.known_facts, *family.synonyms, *transformers.PretrainedConfig().to_dict()}
    known |= {*tiny.listed("IGNORED").get(name, ())}
    unknown = {key for key, value in stock.items() if value is not None} - known
    assert [key for key in unknown if not test_defaults.HARMLESS.search(key)] == []
