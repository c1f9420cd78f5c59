"""EmbeddingGemma 2, whose only output is an embedding of each token."""

import json

import refold
from refold.model.config import with_version_4_keys
from refold.model.facts import resolve
from tests.families import checks, tiny, wrapped
from tests.families.newer import library
from tests.families.newer.test_families import IDS
from tests.layouts.gguf import home_made
from tests.support import llama_cpp
from tests.support.models import torch, transformers

NAME = "embedding_gemma2_text"
ROPE = {
    f"{kind}_attention": {"rope_type": "default", "rope_theta": theta}
    for kind, theta in (("sliding", 40.0), ("full", 300.0))
}
FACTS = {"num_hidden_layers": 4, "sliding_window_pattern": 2, "rope_parameters": ROPE}
FACTS |= {"global_head_dim": 64, "num_global_key_value_heads": 4, "embedding_dim": 96}
FACTS |= {"hidden_size_per_layer_input": 32, "pad_token_id": 0}
MODULES = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]


def save(folder, **changes):
    """As sentence-transformers saves it, with a vision tower."""
    vision = {"model_type": "gemma4_vision", "hidden_size": 32, "intermediate_size": 40}
    vision |= {"num_hidden_layers": 1, "position_embedding_size": 8}
    text = tiny.config_of(NAME, **FACTS, **changes).to_dict()
    config = transformers.EmbeddingGemma2Config(text_config=text, vision_config=vision)
    tiny.randomized(transformers.EmbeddingGemma2Model(config)).save_pretrained(folder)
    home_made.save_bpe(folder)
    modules = [each | {"type": f"sentence_transformers.models.{each['type']}"} for each in MODULES]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


def embeddings(folder):
    with torch.no_grad():
        return wrapped.load(folder)(torch.tensor([IDS])).last_hidden_state[0]


def test_its_defaults_are_the_classs():
    stock = with_version_4_keys(transformers.AutoConfig.for_model(NAME).to_dict())
    assert resolve(tiny.LOADABLE[NAME], {}).maths == resolve(tiny.LOADABLE[NAME], stock).maths


def test_llama_cpp_computes_its_embeddings_and_it_comes_back(tmp_path):
    folder = save(tmp_path / "hf")
    path, expected = tmp_path / "f32.gguf", embeddings(folder)
    refold.convert(folder, path, dtype="f32", text_only=True, verify=True)
    assert tiny.error(library.embeddings(path, IDS), expected) < checks.BOUND
    assert llama_cpp.metadata(path)["gemma-embedding2.pooling_type"][1] == 1
    for name, options in {"alone": {}, "whole": {"base": folder}}.items():
        refold.convert(path, tmp_path / name, **options)
        assert tiny.error(embeddings(tmp_path / name), expected) < 1e-5


def test_its_converter_and_quantizer_agree(tmp_path):
    folder = save(tmp_path / "hf", vocab_size=496)  # the converter cuts rows that have no token
    library.assert_same_types(
        folder, tmp_path, text_only=True, set={"tokenizer.ggml.model": "none"}
    )
    theirs = library.convert(folder, tmp_path / "converted.gguf")
    library.assert_same_tensors(tmp_path / "whole.gguf", theirs)
    assert refold.diff(tmp_path / "whole.gguf", theirs).config == []
