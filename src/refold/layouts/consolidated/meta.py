"""`meta`: params.json beside one consolidated.NN.pth for each tensor-parallel rank."""

import re
from dataclasses import replace
from typing import Any

from refold.containers.documents import Document
from refold.containers.output import OutputFile
from refold.containers.shards import find_weights, read_files, write_weight_file
from refold.errors import RefoldError, listed
from refold.families.llama import LLAMA
from refold.job import Job
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.table_layout import Guesses, TableLayout
from refold.lazy.tensor import Tensors
from refold.mapping.config_map import ConfigMap
from refold.mapping.ranks import Split
from refold.mapping.table import Table, interleaved
from refold.model.config import Config, rope_type
from refold.model.model import Model
from refold.storage.folder import Source

PARAMS = "params.json"
EMBEDDING_AXIS = "embedding_shard_axis"

TABLE: Table = {
    "tok_embeddings": "embed",
    "layers.{layer}.attention_norm": "attn_norm",
    "layers.{layer}.attention.wq": interleaved("q"),
    "layers.{layer}.attention.wk": interleaved("k"),
    "layers.{layer}.attention.wv": "v",
    "layers.{layer}.attention.wo": "o",
    "layers.{layer}.ffn_norm": "mlp_norm",
    "layers.{layer}.feed_forward.w1": "gate",
    "layers.{layer}.feed_forward.w3": "up",
    "layers.{layer}.feed_forward.w2": "down",
    "norm": "final_norm",
    "output": "head",
}
KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}

_RANK_FILE = re.compile(r"consolidated\.(\d{1,6})\.pth")
_LLAMA_2_VOCABULARIES = (32000, 32016)
_SCALED_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SMALL_LLAMA_3_2 = ((2048, 16), (3072, 28))  # (dim, layers) of the models whose rope factor is 32


class Consolidated(TableLayout):
    """What Meta's and Mistral's releases share."""

    settings = (EMBEDDING_AXIS,)
    foreign_keys: tuple[str, ...] = ()  # those that mean it is not a plain dense model

    def claims(self, params: Document) -> bool:
        return not ("head_dim" in params and "hidden_dim" in params)

    def detect(self, source: Source) -> str | None:
        names = [source.file] if source.file else source.folder.names()
        ours = [name for name in names if name.startswith("consolidated") or name == PARAMS]
        has_params = source.folder.has(PARAMS)
        if source.file and has_params and not source.folder.has(hf_folder.CONFIG):
            ours = [source.file]
        if not ours or not self.claims(self.native_config(source) or {}):
            return None
        if not source.file and source.folder.has(hf_folder.CONFIG) and _has_hf_weights(source):
            return None
        if not has_params and not any(map(_RANK_FILE.fullmatch, ours)):
            return None
        return f"it has {listed(ours, 3)}"

    def native_config(self, source: Source) -> Document | None:
        params = super().native_config(source)
        return params["model"] if params and isinstance(params.get("model"), dict) else params

    def open(self, source: Source, job: Job) -> Checkpoint:
        folder = source.folder
        numbered = {int(m[1]): m[0] for m in map(_RANK_FILE.fullmatch, folder.names()) if m}
        named = source.file if source.file != PARAMS else None
        if not numbered or (named and not _RANK_FILE.fullmatch(named)):
            one = named or next((n for n in folder.names() if n.startswith("consolidated")), None)
            return replace(super().open(Source(folder, one), job), source=source)
        if gaps := [f"{n:02d}" for n in range(min(max(numbered), 4096)) if n not in numbered]:
            raise RefoldError(f"{folder.name}: consolidated.{gaps[0]}.pth is missing.")
        sets = [read_files(folder, [numbered[rank]]) for rank in sorted(numbered)]
        ranks = [weights.tensors for weights in sets]
        return Checkpoint(source, ranks, self.native_config(source), sets[0])

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        for key in self.foreign_keys:
            if native.get(key) not in (None, -1, 0):
                raise RefoldError(f"{where} has {key}, so this is not a plain {self.family.name}.")
        stated, _ = super().read_config(native, ranks, where)
        for key in ("hidden_size", "num_hidden_layers", "num_attention_heads"):
            if type(stated[key]) is not int or stated[key] < 1:
                raise RefoldError(f"{where}: the value for {key} is not a positive whole number.")
        embedding = ranks[0].get("tok_embeddings.weight") if ranks else None
        if stated.get("vocab_size", -1) == -1 and embedding:
            by_rows = embedding.cols == stated["hidden_size"]
            stated["vocab_size"] = embedding.rows * (len(ranks) if by_rows else 1)
        return stated, {"tie_word_embeddings": False}

    def split(self, model: Model, job: Job, checkpoint: Checkpoint | None) -> Split:
        """Llama 1 and 2 cut the embedding by columns, and Llama 3 by rows."""
        if checkpoint is None:
            usual = int(model.facts["vocab_size"] in _LLAMA_2_VOCABULARIES)
            by_columns = job.setting(EMBEDDING_AXIS, usual, (0, 1))
        else:
            embedding = checkpoint.ranks[0].get("tok_embeddings.weight")
            by_columns = embedding is not None and embedding.cols != model.facts["hidden_size"]
        return Split(roles={"embed": "hidden" if by_columns else "vocab"})


def _has_hf_weights(source: Source) -> bool:
    names = source.folder.names()
    return any(name.startswith(("model", "pytorch_model")) for name in names) and bool(
        find_weights(source)
    )


class Meta(Consolidated):
    foreign_keys = ("vision_chunk_size", "quantization_args", "lora_args", "moe_args", "moe")

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        stated, guesses = super().read_config(native, ranks, where)
        dim, heads = stated["hidden_size"], stated["num_attention_heads"]
        multiple, multiplier = native.get("multiple_of", 256), native.get("ffn_dim_multiplier") or 1
        if type(multiple) is not int or multiple < 1 or not _is_small_number(multiplier):
            raise RefoldError(
                f"{where}: multiple_of or ffn_dim_multiplier is not a positive number."
            )
        stated["intermediate_size"] = _feed_forward_size(dim, multiple, multiplier)
        queries = ranks[0].get("layers.0.attention.wq.weight") if ranks else None
        stated["head_dim"] = native.get("head_dim") or dim // heads
        if queries and "head_dim" not in native and _is_whole(ranks, stated):
            stated["head_dim"] = queries.rows * len(ranks) // heads
        scaled, third = bool(native.get("use_scaled_rope")), stated.get("vocab_size") == 128256
        stated["rope_scaling"] = dict(_SCALED_ROPE) if scaled else None
        guesses = {**guesses, "max_position_embeddings": _context(stated, scaled, third)}
        if scaled:
            small = (dim, stated["num_hidden_layers"]) in _SMALL_LLAMA_3_2
            guesses["rope_scaling.factor"] = 32.0 if small else 8.0
        tokens = (128000, 128001) if third else (1, 2)
        return stated, guesses | dict(zip(("bos_token_id", "eos_token_id"), tokens, strict=True))

    def write_config(self, model: Model, job: Job) -> Document:
        facts, native = model.facts, super().write_config(model, job)
        native |= _feed_forward_keys(facts["hidden_size"], facts["intermediate_size"])
        if facts["head_dim"] * facts["num_attention_heads"] != facts["hidden_size"]:
            native["head_dim"] = facts["head_dim"]
            job.notes.add(
                "warning",
                "Meta's own code cannot load this model: it takes head_dim to be dim / n_heads.",
            )
        if rope_type(facts["rope_scaling"]) == "llama3":
            native["use_scaled_rope"] = True
        return native

    def weight_files(self, ranks: list[Tensors], job: Job) -> list[OutputFile]:
        return [
            write_weight_file(f"consolidated.{n:02d}.pth", rank) for n, rank in enumerate(ranks)
        ]


def _is_small_number(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < 2**24


def _is_whole(ranks: list[Tensors], stated: Config) -> bool:
    """Whether no rank is missing, going by the feed-forward size."""
    gate = ranks[0].get("layers.0.feed_forward.w1.weight")
    return gate is not None and gate.rows * len(ranks) == stated["intermediate_size"]


def _context(stated: Config, scaled: bool, third: bool) -> int:
    if scaled or third:
        return 131072 if scaled else 8192
    if stated["rope_theta"] == 1e6:  # Code Llama
        return 16384
    return 2048 if stated["rms_norm_eps"] == 1e-6 else 4096


def _feed_forward_size(dim: int, multiple: int, multiplier: float) -> int:
    return multiple * -(-int(multiplier * (8 * dim // 3)) // multiple)


def _feed_forward_keys(dim: int, size: int) -> Document:
    """params.json only implies the size, so look for round numbers that give it."""
    multiples = [2**power for power in (8, 10, 12, 9, 11, 7, 6, 5) if size % 2**power == 0]
    for multiplier in (1, *(tenths / 10 for tenths in range(11, 21))):
        for multiple in multiples:
            if _feed_forward_size(dim, multiple, multiplier) == size:
                scaled = {} if multiplier == 1 else {"ffn_dim_multiplier": multiplier}
                return {"multiple_of": multiple, **scaled}
    if size >= 8 * dim // 3:
        return {"multiple_of": size}
    return {"multiple_of": size, "ffn_dim_multiplier": (size + 0.5) / (8 * dim // 3)}


LAYOUT = Meta(
    name="meta",
    summary="Meta's Llama releases: params.json and consolidated.NN.pth",
    family=LLAMA,
    table=TABLE,
    config=ConfigMap(
        KEYS,
        required=("dim", "n_layers", "n_heads"),
        defaults={"rope_theta": 10000.0, "rms_norm_eps": 1e-5},
        implied={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    ),
    config_file=PARAMS,
    stores_tied_head=True,
    flags=("tp",),
)
