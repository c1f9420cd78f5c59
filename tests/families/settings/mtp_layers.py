"""The MTP layers of each family's release: the config's keys for them, and their tensors."""

from functools import partial

from tests.families import mtp

_ONE = {"num_nextn_predict_layers": 1}
_SIGMOID = _ONE | {"scoring_func": "sigmoid"}

MTP = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe"), (_SIGMOID, mtp.further_layer)),
    "glm4_moe_lite": (_SIGMOID | {"first_k_dense_replace": 2}, mtp.further_layer),
    "glm_moe_dsa": (_SIGMOID, partial(mtp.further_layer, head=None)),
    "cohere2_moe": (_ONE, partial(mtp.further_layer, head=None)),
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text"), ({"mtp_num_hidden_layers": 1}, mtp.of_qwen)
    ),
    "qwen3_next": ({}, mtp.of_qwen),
    "exaone_moe": (_ONE, mtp.of_qwen),
    "hy_v3": (_ONE, partial(mtp.further_layer, norm="final_layernorm", head=None)),
    "mimo_v2_flash": ({}, mtp.of_mimo),
    "nemotron_h": (_ONE, mtp.of_nemotron),
}
