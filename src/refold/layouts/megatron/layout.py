"""`megatron`: read from either of Megatron's formats, and written as a file for each rank."""

from dataclasses import replace

from refold.containers.output import OutputFile, plain_file
from refold.containers.torch_writer import write_torch
from refold.containers.unpickler import Instance
from refold.errors import RefoldError
from refold.job import Job
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.megatron import config, names, reading, writing
from refold.layouts.megatron.finding import NEMO_RANK_FILE, RANK_FILE, TRACKER, find
from refold.layouts.megatron.per_rank import Place, rank_folder, read_rank
from refold.lazy.tensor import Tensors
from refold.mapping.assembly import assemble, disassemble, require_roles_only
from refold.model.family import Family
from refold.model.model import Model, Origin
from refold.quantize.policy import TypePolicy
from refold.side_files import carried_files
from refold.storage.folder import Source

_RELEASE = "release"  # in place of an iteration: Megatron then looks for no optimizer state


class Megatron(Layout[Model]):
    name = "megatron"
    summary = "Megatron-LM, NeMo and Megatron-Bridge: torch_dist (read) and per-rank files"
    flags = ("tp", "pp")
    settings = (*reading.SETTINGS, *writing.SETTINGS)

    def holds(self, family: Family) -> bool:
        return family.block in config.BLOCKS

    def detect(self, source: Source) -> str | None:
        found = source.once(find)
        if found is None:
            return None
        if found.rank_files and (first := min(found.rank_files.values())).endswith(NEMO_RANK_FILE):
            stored = read_rank(found, first).stored  # NeMo's adapters have files of the same name
            if any(".adapter_layer." in name for name in stored) or not any(
                name.endswith(("word_embeddings.weight", "linear_qkv.weight")) for name in stored
            ):
                return None
        return found.evidence

    def open(self, source: Source, job: Job) -> Checkpoint:
        return reading.open_checkpoint(source, job)

    def joined(self, checkpoint: Checkpoint, job: Job) -> Tensors:
        return reading.joined(checkpoint, job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        saved: reading.Saved = checkpoint.details
        stored = reading.table_tensors(checkpoint, job)
        try:
            model = replace(reading.described(saved, stored, job), origin=Origin(self.name))
        except config.Unsupported as reason:
            if job.reads_values:
                raise
            job.notes.add("warning", str(reason))  # it can still be inspected
            return Model(None, {}, extras=stored, origin=Origin(self.name))
        stored = reading.with_frozen(saved, reading.without_padding(stored, model, job), model, job)
        return assemble(model, reading.table_of(saved.arguments), [stored])

    def write(self, content: Model, job: Job) -> Draft:
        family = require_roles_only(content, self.name)
        if not self.holds(family):
            raise RefoldError(f"The {self.name} layout cannot hold a {family.name} model.")
        args = writing.trainer_arguments(content, job)
        [entries] = disassemble(content, names.TABLE, self.name)
        policy = TypePolicy(content, job, self.name)
        typed = [replace(entry, tensor=policy.apply(entry)) for entry in entries]
        ranks = writing.ranks_of(typed, content, args)
        run = {
            "args": Instance("argparse.Namespace", (), args),
            "checkpoint_version": 3.0,
            "iteration": 0,
        }

        def files() -> list[OutputFile]:
            sizes = Place(job.options.pp, 1, job.options.tp)
            weights = [
                write_torch(
                    f"{_RELEASE}/{rank_folder(place, sizes)}/{RANK_FILE}", run | {"model": tensors}
                )
                for place, tensors in ranks.items()
            ]
            tracker = plain_file(TRACKER, _RELEASE.encode())
            return [*weights, tracker, *carried_files(content, self.name, job)]

        return Draft(list(ranks.values()), files)


LAYOUT = Megatron()
