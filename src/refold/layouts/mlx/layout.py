"""`mlx`: what mlx-lm and mlx-vlm load. Every folder is asked, so the rest is imported late."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from refold.containers.safetensors import looks_like_safetensors, safetensors_metadata
from refold.containers.shards import find_weights, read_weights
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.mlx.names import GROUP_SIZE, MLX, QUANTIZATION, QUANTS
from refold.model.cache import Cache, Keeping, find_cache
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.spelling import Spelling
from refold.spellings.mlx import mlx_table
from refold.storage.folder import Source
from refold.tensors.codec import Codec, Scalar


class Mlx(Layout[Model]):
    name = MLX
    summary = "what mlx-lm and mlx-vlm load, on Apple silicon and elsewhere"
    flags = ("max_shard_size", "imatrix", "fit")
    quants = QUANTS
    settings = (GROUP_SIZE,)
    holds_towers = True
    library = MLX

    def holds(self, family: Family) -> bool:
        return bool(family.spellings(MLX))

    def spellings(self, family: Family) -> list[Spelling]:
        return [replace(each, rows=mlx_table(family)) for each in family.spellings(MLX)]

    def auxiliary_roles(self, family: Family) -> Collection[str]:
        return family.roles.keys() - family.mtp_roles

    def fit_candidates(self, entry: Entry, has_importance: bool) -> Sequence[Codec]:
        from refold.layouts.mlx.choosing import candidates

        return candidates(entry)

    def find_cache(self, model: Model, dtype: Scalar | None = None) -> Cache | None:
        """Follow mlx_lm/models/cache.py, which keeps values in the model's own float type."""
        keeping = Keeping("mlx-lm", 2048, (dtype or model.dtype).dtype.itemsize, index_copies=2)
        spellings = self.spellings(model.family) if model.family else []
        return find_cache(model, next(iter(spellings), None), keeping)

    def detect(self, source: Source) -> str | None:
        config = hf_folder.config_of(source)
        if config is None:
            return None
        settings = config.get(QUANTIZATION)
        if isinstance(settings, dict) and {"bits", GROUP_SIZE} <= settings.keys():
            return "config.json has MLX's quantization"
        if not source.once(find_weights):
            return None
        for name in list(source.once(read_weights).shards)[:1]:
            blob = source.folder.open(name)
            metadata = safetensors_metadata(blob) if looks_like_safetensors(blob) else None
            if isinstance(metadata, dict) and metadata.get("format") == MLX:
                return f"{name} says that MLX saved it"
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        return hf_folder.open_folder(source, job.notes)

    def describe(self, source: Source, job: Job) -> Model:
        from refold.layouts.mlx.reading import describe_model

        return describe_model(source, job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        from refold.layouts.mlx.reading import read_model

        return read_model(checkpoint, job)

    def write(self, content: Model, job: Job) -> Draft:
        from refold.layouts.mlx.writing import draft_model

        return draft_model(content, job)


LAYOUT = Mlx()
