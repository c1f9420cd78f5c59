"""`megatron`: a file for each rank, or one distributed checkpoint for any parallel size."""

from collections.abc import Collection
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import DEFAULT_SHARD_SIZE
from refold.containers.torch_writer import write_torch
from refold.containers.unpickler import Instance
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.rank_files import NEMO_FILE, UNEVEN_STAGES
from refold.layouts.megatron import (
    config,
    distributed_writing,
    launching,
    mtp,
    rank_writing,
    reading,
    writing,
)
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.distributed_writing import NUMBERED
from refold.layouts.megatron.finding import TRACKER, find
from refold.layouts.megatron.per_rank import read_rank
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import assemble, disassemble, require_roles_only
from refold.model.model import Model, Origin
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.spellings.megatron import hybrid, names
from refold.spellings.megatron.specs import ASSUMES, BRIDGE, HYBRID, SLIME, in_megatron
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import carried_files

LAYER_SPEC = "layer_spec"
_RELEASE = "release"  # in place of an iteration: Megatron then looks for no optimizer state


class Megatron(Layout[Model]):
    name = "megatron"
    summary = "Megatron-LM, NeMo and Megatron-Bridge: torch_dist and per-rank files"
    flags = ("tp", "pp", "ep", "container", "max_shard_size")
    containers = ("torch", "torch_dist")
    settings = (*reading.SETTINGS, *writing.SETTINGS, LAYER_SPEC)

    def holds(self, family: Family) -> bool:
        return bool(family.spellings("megatron"))

    def spellings(self, family: Family) -> list[Spelling]:
        if not self.holds(family):
            return []
        own = in_megatron(family)
        assumes = {**ASSUMES, **own.spelling.assumes} if family.sparse else own.spelling.assumes
        return [replace(own.spelling, rows=own.table(), keys=own.config.keys, assumes=assumes)]

    def auxiliary_roles(self, family: Family) -> Collection[str]:
        return family.mtp_roles

    def detect(self, source: Source) -> str | None:
        found = source.once(find)
        if found is None:
            return None
        if found.rank_files and (first := min(found.rank_files.values())).endswith(NEMO_FILE):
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
        job = reading.with_saved_base(saved.found, job)
        stored = reading.table_tensors(checkpoint, job)
        try:
            model = replace(reading.described(saved, stored, job), origin=Origin(self.name))
        except config.Unsupported as reason:
            if job.reads_values:
                raise
            job.notes.add("warning", str(reason))  # it can still be inspected
            return Model(None, {}, extras=stored, origin=Origin(self.name))
        stored = reading.with_frozen(saved, reading.without_padding(stored, model, job), model, job)
        model = assemble(model, reading.table_of(model, saved.arguments, stored), [stored])
        copies = saved.arguments.section(config.HF_CONFIG).get(mtp.COPIES)
        return mtp.with_copies(model, copies)

    def write(self, content: Model, job: Job) -> Draft:
        require_roles_only(content, self.name)
        spelling = in_megatron(content.known_family)
        layer_spec = job.setting(LAYER_SPEC, "gpt", spelling.layer_specs)
        args = writing.trainer_arguments(content, job)
        model, copies = mtp.without_copies(content, job)
        if args.get("mtp_num_layers"):
            args[config.HF_CONFIG][mtp.COPIES] = copies
        centered = bool(spelling.family.norm_offset)
        table = spelling.table(slime=layer_spec == SLIME, zero_centered=centered)
        [entries] = disassemble(model, table, self.name)
        policy = TypePolicy(content, job, self.name)
        whole = {entry.name: policy.apply(entry) for entry in entries}
        if layer_spec == HYBRID:
            whole, args = hybrid.apart(whole), args | hybrid.arguments_apart(args)
            args |= {key: 2 * args[key] for key in UNEVEN_STAGES if key in args}
        trainer = {SLIME: SLIME, HYBRID: BRIDGE}.get(layer_spec, spelling.trainer)
        launching.note_launch_line(args, trainer, job.notes)
        for name in {names.EMBEDDING, names.OUTPUT} & whole.keys():
            whole[name] = ops.pad(whole[name], 0, args["padded_vocab_size"])
        run = {
            "args": Instance("argparse.Namespace", (), args),
            "checkpoint_version": 3.0,
            "iteration": 0,
        }
        container = _distributed if args["ckpt_format"] == "torch_dist" else _per_rank
        weights = container(whole, Arguments(args, self.name), run, job.options.max_shard_size)

        def files() -> list[OutputFile]:
            tracker = plain_file(TRACKER, _RELEASE.encode())
            return [*weights.files(), tracker, *carried_files(content, self.name, job)]

        return Draft(weights.ranks, files, content=mtp.with_copies(model, copies))


def _per_rank(whole: Tensors, args: Arguments, run: Document, file_size: int | None) -> Draft:
    if file_size:
        raise RefoldError("A rank has one file, so --max-shard-size needs --container torch_dist.")
    grid, ranks = rank_writing.grid_of(args), rank_writing.shared_out(whole, args)

    def files() -> list[OutputFile]:
        return [
            write_torch(f"{_RELEASE}/{grid.path(place)}", run | {"model": tensors})
            for place, tensors in ranks.items()
        ]

    return Draft(list(ranks.values()), files)


def _distributed(whole: Tensors, args: Arguments, run: Document, file_size: int | None) -> Draft:
    stacks = distributed_writing.stacked(whole, args)

    def files() -> list[OutputFile]:
        values = stacks | distributed_writing.empty_states(whole, args)
        common = run | ({"content_metadata": {NUMBERED: True}} if args.get(NUMBERED) else {})
        return distributed_writing.step_files(
            _RELEASE, values, common, file_size or DEFAULT_SHARD_SIZE
        )

    return Draft([{key: stack.whole() for key, stack in stacks.items()}], files)


LAYOUT = Megatron()
