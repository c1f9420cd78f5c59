"""`gpt-oss`: OpenAI's own release, the `original/` folder."""

from refold.basics.errors import RefoldError
from refold.containers.documents import json_file
from refold.containers.output import OutputFile
from refold.containers.shards import read_files, split_into_shards, write_weight_file
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.table_layout import TableLayout
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.quantize.releases import mxfp4_pairs
from refold.spellings.dialects.openai import OPENAI
from refold.storage.folder import Source
from refold.tensors.tensor import Tensors


class OpenAI(TableLayout):
    quants = ("mxfp4",)

    def detect(self, source: Source) -> str | None:
        if self.dialect.recognises(hf_folder.config_of(source) or {}):
            return "config.json has experts_per_token and swiglu_limit, and no model_type"
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        """Open every safetensors file of the folder and no index, as OpenAI's loader does."""
        files = [name for name in source.folder.names() if name.endswith(".safetensors")]
        if not files:
            raise RefoldError(f"{source.folder.name}: holds no .safetensors file.")
        weights = read_files(source.folder, files)
        return Checkpoint(source, [weights.tensors], self.native_config(source), weights)

    def unpacked(self, stored: Tensors, model: Model, source: Source, job: Job) -> Tensors:
        return mxfp4_pairs.join_pairs(stored)

    def typed(self, entries: list[Entry], model: Model, job: Job) -> Tensors:
        if not job.options.quant and not mxfp4_pairs.experts_are_mxfp4(model):
            raise RefoldError(
                "The gpt-oss layout holds experts only in MXFP4. Give --quant mxfp4, which is "
                "exact for weights that came from MXFP4 and lossy for any others."
            )
        return mxfp4_pairs.with_mxfp4_experts(entries, model, job, self.name)

    def stored(self, typed: Tensors) -> Tensors:
        return mxfp4_pairs.split_pairs(typed)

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


LAYOUT = OpenAI(OPENAI, flags=("max_shard_size",))
