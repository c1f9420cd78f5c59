"""Language models that transformers has only beside a tower, which a GGUF of refold's lacks."""

import pytest

import refold
from refold.catalog import multimodal_of
from tests.families import checks, tiny, wrapped
from tests.families.only_wrapped import NEWER, PINNED, save_chameleon
from tests.support import llama_cpp, models


@pytest.mark.parametrize("swin_norm", [False, True])
def test_llama_cpp_computes_chameleons_logits_of_text_or_refold_refuses(tmp_path, swin_norm):
    folder = save_chameleon(tmp_path / "hf", swin_norm=swin_norm)
    options = {"dtype": "f32", "text_only": True, "accept": "swin_norm"}
    report = refold.convert(folder, tmp_path / "f32.gguf", **options)
    ids, actual = llama_cpp.logits(tmp_path / "f32.gguf", tiny.PROMPT)
    expected = models.logits(wrapped.load(folder), [ids])[0]
    assert (tiny.error(actual[:, 8196:], expected[:, 8196:]) > checks.BOUND) == swin_norm
    assert bool(report.accepted) == swin_norm


@pytest.mark.parametrize("save", [*PINNED.values(), *NEWER.values()])
def test_it_is_copied_whole_and_leaves_a_gguf_only_with_its_tower(tmp_path, save):
    folder, path = save(tmp_path / "hf"), tmp_path / "model.gguf"
    assert refold.convert(folder, tmp_path / "copy", max_shard_size="1MB").warnings == []
    models.assert_same_bits(models.tensors(tmp_path / "copy"), models.tensors(folder))
    if not multimodal_of(models.config_of(folder)).towers:
        with pytest.raises(refold.RefoldError, match="--text-only"):
            refold.convert(folder, path)
    refold.convert(folder, path, text_only=True, verify=True)
    refold.convert(path, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    with pytest.raises(refold.RefoldError, match=r"without its towers|lacks the other towers"):
        refold.convert(path, tmp_path / "back")
