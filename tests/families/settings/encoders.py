"""The encoders, and the models with a decoder too."""

_BERT = {"hidden_size": 256, "layer_norm_eps": 1e-3, "type_vocab_size": 3, "pad_token_id": 0}
_ROBERTA = _BERT | {"type_vocab_size": 1, "pad_token_id": 3}
_THETAS = {"full_attention": {"rope_theta": 900.0}, "sliding_attention": {"rope_theta": 70.0}}
CONFIGS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA | {"pad_token_id": 0},
    "camembert": _ROBERTA,
    "nomic_bert": _BERT | {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "jina_embeddings_v3": {"layer_norm_eps": 1e-3, "pad_token_id": 3},
    "eurobert": {"num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 700.0},
    "modernbert": {
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
        "local_attention": 6,
        "norm_eps": 1e-3,
        "classifier_pooling": "mean",
        "rope_parameters": {k: v | {"rope_type": "default"} for k, v in _THETAS.items()},
    },
}
IGNORED = {
    "distilbert": ("sinusoidal_pos_embds",),  # it only chooses how the table starts
    "eurobert": ("classifier_pooling",),  # this is a fact of its classifier
    "modernbert": (
        *("classifier_pooling", "deterministic_flash_attn"),
        *("sparse_prediction", "sparse_pred_ignore_index"),
    ),
}
