"""`meta`: params.json beside one consolidated.NN.pth for each tensor-parallel rank."""

import re
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document
from refold.containers.output import OutputFile
from refold.containers.shards import find_weights, read_files, write_weight_file
from refold.layouts.common import hf_folder
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.table_layout import TableLayout
from refold.model.job import Job
from refold.model.mapping.ranks import Split
from refold.model.model import Model
from refold.spellings.dialects.consolidated import EMBEDDING, META
from refold.storage.folder import Source
from refold.tensors.tensor import Tensors

PARAMS = "params.json"
EMBEDDING_AXIS = "embedding_shard_axis"
_RANK_FILE = re.compile(r"consolidated\.(\d{1,6})\.pth")
_LLAMA_2_VOCABULARIES = (32000, 32016)


class Consolidated(TableLayout):
    """What Meta's and Mistral's releases share."""

    settings = (EMBEDDING_AXIS,)

    def detect(self, source: Source) -> str | None:
        names = [source.file] if source.file else source.folder.names()
        ours = [name for name in names if name.startswith("consolidated") or name == PARAMS]
        has_params = source.folder.has(PARAMS)
        if source.file and has_params and not source.folder.has(hf_folder.CONFIG):
            ours = [source.file]
        if not ours or not self.dialect.recognises(
            {"dim": None, **(self.native_config(source) or {})}
        ):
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

    def split(self, model: Model, job: Job, checkpoint: Checkpoint | None) -> Split:
        """Llama 1 and 2 cut the embedding by columns, and Llama 3 by rows."""
        if checkpoint is None:
            usual = int(model.facts["vocab_size"] in _LLAMA_2_VOCABULARIES)
            by_columns = job.setting(EMBEDDING_AXIS, usual, (0, 1))
        else:
            embedding = checkpoint.ranks[0].get(EMBEDDING)
            by_columns = embedding is not None and embedding.cols != model.facts["hidden_size"]
        return Split(roles={"embed": "hidden" if by_columns else "vocab"})


def _has_hf_weights(source: Source) -> bool:
    names = source.folder.names()
    return any(name.startswith(("model", "pytorch_model")) for name in names) and bool(
        find_weights(source)
    )


class Meta(Consolidated):
    def weight_files(self, ranks: list[Tensors], job: Job) -> list[OutputFile]:
        return [
            write_weight_file(f"consolidated.{n:02d}.pth", rank) for n, rank in enumerate(ranks)
        ]


LAYOUT = Meta(META, config_file=PARAMS, flags=("tp",))
