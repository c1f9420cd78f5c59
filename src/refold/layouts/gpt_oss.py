"""`gpt-oss`: OpenAI's own release, the `original/` folder."""

from refold.containers.documents import Document, json_file
from refold.containers.output import OutputFile
from refold.containers.shards import read_files, split_into_shards, write_weight_file
from refold.errors import RefoldError
from refold.families.gpt_oss import GATE_UP, GPT_OSS
from refold.job import Job
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.table_layout import Guesses, TableLayout
from refold.lazy.tensor import Tensors
from refold.mapping.assembly import Entry
from refold.mapping.config_map import ConfigMap
from refold.mapping.table import Table, join, stack
from refold.model.config import Config
from refold.model.model import Model
from refold.schemes import mxfp4_pairs
from refold.storage.folder import Source

_TABLE: Table = {
    "embedding": "embed",
    "block.{layer}.attn.norm.{scale|}": "attn_norm",
    "block.{layer}.attn.qkv": join("q k v"),
    "block.{layer}.attn.sinks{|}": "sinks",
    "block.{layer}.attn.out": "o",
    "block.{layer}.mlp.norm.{scale|}": "mlp_norm",
    "block.{layer}.mlp.gate": "router",
    "block.{layer}.mlp.mlp1_{weight.blocks|bias}": stack(GATE_UP),
    "block.{layer}.mlp.mlp2_{weight.blocks|bias}": stack("expert_down"),
    "norm.{scale|}": "final_norm",
    "unembedding": "head",
}
_KEYS = {
    "num_hidden_layers": "num_hidden_layers",
    "num_experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "swiglu_limit": "swiglu_limit",
    "head_dim": "head_dim",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "sliding_window": "sliding_window",
    "initial_context_length": "rope_scaling.original_max_position_embeddings",
    "rope_theta": "rope_theta",
    "rope_scaling_factor": "rope_scaling.factor",
    "rope_ntk_alpha": "rope_scaling.beta_slow",
    "rope_ntk_beta": "rope_scaling.beta_fast",
}


class OpenAI(TableLayout):
    quants = ("mxfp4",)

    def detect(self, source: Source) -> str | None:
        config = hf_folder.config_of(source) or {}
        if "model_type" not in config and {"experts_per_token", "swiglu_limit"} <= config.keys():
            return "config.json has experts_per_token and swiglu_limit, and no model_type"
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        """As OpenAI's loader does: every safetensors file of the folder, and no index."""
        files = [name for name in source.folder.names() if name.endswith(".safetensors")]
        if not files:
            raise RefoldError(f"{source.folder.name}: holds no .safetensors file.")
        weights = read_files(source.folder, files)
        return Checkpoint(source, [weights.tensors], self.native_config(source), weights)

    def read_config(
        self, native: Document, ranks: list[Tensors], where: str
    ) -> tuple[Config, Guesses]:
        stated, _ = super().read_config(native, ranks, where)
        rope = stated["rope_scaling"]
        sizes = (rope["factor"], rope["original_max_position_embeddings"])
        if not all(isinstance(size, int | float) and 0 < size < 2**32 for size in sizes):
            raise RefoldError(f"{where}: its rope settings are not positive numbers.")
        stated["max_position_embeddings"] = int(sizes[0] * sizes[1])
        released = stated["vocab_size"] == GPT_OSS.defaults["vocab_size"]
        tokens = {"eos_token_id": 200002, "pad_token_id": 199999} if released else {}
        return stated, {"tie_word_embeddings": False, **tokens}

    def unpacked(self, stored: Tensors, model: Model, source: Source, job: Job) -> Tensors:
        return mxfp4_pairs.paired(stored)

    def typed(self, entries: list[Entry], model: Model, job: Job) -> Tensors:
        if not job.options.quant and not mxfp4_pairs.experts_are_mxfp4(model):
            raise RefoldError(
                "The gpt-oss layout holds experts only in MXFP4. Give --quant mxfp4, which is "
                "exact for weights that came from MXFP4 and lossy for any others."
            )
        return mxfp4_pairs.with_mxfp4_experts(entries, model, job, self.name)

    def stored(self, typed: Tensors) -> Tensors:
        return mxfp4_pairs.unpaired(typed)

    def weight_files(self, ranks: list[Tensors], job: Job) -> list[OutputFile]:
        [tensors] = ranks
        shards = split_into_shards(tensors, job.options.max_shard_size)
        names = [f"model-{n:05d}-of-{len(shards):05d}" for n in range(1, len(shards) + 1)]
        files = [
            write_weight_file(f"{name if len(shards) > 1 else 'model'}.safetensors", shard)
            for name, shard in zip(names, shards, strict=True)
        ]
        labels = {"blocks": "FP4", "scales": "UE8"}
        types = {name: labels.get(name[-6:], t.codec.name) for name, t in tensors.items()}
        return [*files, json_file("dtypes.json", types)]


LAYOUT = OpenAI(
    name="gpt-oss",
    summary="OpenAI's GPT-OSS release, the original/ folder",
    family=GPT_OSS,
    table=_TABLE,
    config=ConfigMap(
        _KEYS,
        required=("num_hidden_layers", "num_experts", "vocab_size", "hidden_size"),
        defaults={
            "rope_scaling.original_max_position_embeddings": 4096,
            "rope_scaling.factor": 32.0,
            "rope_scaling.beta_slow": 1.0,
            "rope_scaling.beta_fast": 32.0,
        },
        implied={
            "rope_scaling.rope_type": "yarn",
            "rope_scaling.truncate": False,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "hidden_act": "silu",
        },
    ),
    stores_tied_head=True,
    flags=("max_shard_size",),
)
