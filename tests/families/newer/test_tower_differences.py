"""What test_towers.py cannot show of Granite 4 Vision and VibeVoice-ASR."""

from dataclasses import replace

import pytest

import refold
from tests.families import tiny
from tests.families.newer import library
from tests.support import llama_cpp

SETUPS = tiny.listed("WRAPPED")
SEMANTIC = "semantic_tokenizer_encoder_config"


def test_granites_projectors_add_to_the_layers_that_its_converter_names(tmp_path):
    folder = SETUPS["granite4_vision"].save(tmp_path / "hf")
    refold.convert(folder, tmp_path / "ours.gguf")
    for path in (tmp_path / "ours.gguf", library.convert(folder, tmp_path / "theirs.gguf")):
        assert llama_cpp.metadata(path)["granite.deepstack_mapping"][1] == [
            -1,
            1,
            2,
            3,
            4,
            5,
            -1,
            6,
        ]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("granite4_vision", {"deepstack_layer_map": [[-1, 1]]}, "one to have the first"),
        ("granite4_vision", {"deepstack_layer_map": [[-1, 0], [-2, 2]]}, "to itself"),
        ("granite4_vision", {"deepstack_layer_map": [[0, 0]]}, "a layer's output"),
        ("granite4_vision", {"vision_feature_select_strategy": "default"}, "select_strategy"),
        (
            "vibevoice_asr",
            {SEMANTIC: SETUPS["vibevoice_asr"].config[SEMANTIC] | {"rms_norm_eps": 0.1}},
            "one rms_norm_eps for both",
        ),
    ],
)
def test_a_tower_that_llama_cpp_would_run_as_another_is_refused(tmp_path, name, changes, cause):
    setup = SETUPS[name]
    folder = replace(setup, config=setup.config | changes).save(tmp_path / "hf")
    with pytest.raises(refold.RefoldError, match=cause):
        refold.convert(folder, tmp_path / "model.gguf")
    refold.convert(folder, tmp_path / "model.gguf", text_only=True, verify=True)
