"""`megatron`: a file for each rank, or one distributed checkpoint for any parallel size."""

from collections.abc import Callable, Collection
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import DEFAULT_SHARD_SIZE
from refold.containers.torch_writer import write_torch
from refold.containers.unpickler import Instance
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.rank_files import NEMO_FILE
from refold.layouts.megatron import (
    config,
    distributed_writing,
    launching,
    mtp,
    rank_writing,
    reading,
    spare_rows,
    towers,
    writing,
)
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.distributed_writing import NO_STATE, NUMBERED
from refold.layouts.megatron.finding import TRACKER, find
from refold.layouts.megatron.per_rank import read_rank
from refold.layouts.megatron.spare_rows import FILLED
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import assemble, disassemble, require_no_strays
from refold.model.model import Model, Origin
from refold.model.roles import HEAD
from refold.model.spelling import Spelling
from refold.quantize.policy import TypePolicy
from refold.spellings.megatron import hybrid, names, slime
from refold.spellings.megatron.specs import (
    BRIDGE,
    HYBRID,
    LAYER_SPEC,
    SLIME,
    in_megatron,
    spellings_of,
)
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.tensor import Tensors
from refold.tokenizers.side_files import carried_files

_Rename = Callable[[str], str]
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
        each = spellings_of(family) if self.holds(family) else ()
        return [
            replace(own.spelling, rows=own.table(), keys=own.config.keys, assumes=own.assumes)
            for own in each
        ]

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
        return reading.join_ranks(checkpoint, job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        job = reading.with_saved_base(checkpoint.details, job)
        try:
            model = _read_model(checkpoint, job)
        except config.Unsupported as reason:
            if job.reads_values:
                raise
            job.notes.add("warning", str(reason))  # it can still be inspected
            model = Model(None, {}, extras=reading.rename_to_table(checkpoint, job)[0])
        return replace(model, origin=Origin(self.name))

    def write(self, content: Model, job: Job) -> Draft:
        require_no_strays(content, content.extras.keys() - content.towers.keys(), self.name)
        spelling = in_megatron(content)
        specs = spelling.layer_specs
        usual = spelling.usual_layer_spec(has_towers=bool(content.towers))
        layer_spec = job.setting(LAYER_SPEC, usual, specs)
        model, beside = towers.take_apart(content, job.notes, slime=layer_spec == SLIME)
        args = writing.trainer_arguments(model, job, hybrid=layer_spec == HYBRID)
        model, copies = mtp.without_copies(model, job)
        filled, has_zeros = spare_rows.fill_spare_rows(model)
        args[config.HF_CONFIG] |= {
            **({mtp.COPIES: copies} if args.get("mtp_num_layers") else {}),
            **({FILLED: True} if has_zeros else {}),
            **({towers.WHOLE_CONFIG: towers.describe_whole(model)} if beside else {}),
        }
        centered = bool(spelling.family.norm_offset)
        table = spelling.table(slime=layer_spec == SLIME, zero_centered=centered)
        policy = TypePolicy(content, job, self.name)
        whole = {one.name: policy.apply(one) for one in disassemble(filled, table, self.name)[0]}
        for name in whole.keys() & (names.EMBEDDING, *[names.OUTPUT] * (HEAD in model.tensors)):
            whole[name] = ops.pad(whole[name], 0, args["padded_vocab_size"])
        if layer_spec == SLIME:
            whole = slime.move_rotated_rows(whole, model.facts, to_the_end=True)
        if layer_spec == HYBRID:
            whole, args = hybrid.to_hybrid(whole, args)
        whole |= {entry.name: policy.apply(entry) for entry in beside}
        is_usual = layer_spec == specs[0] and not beside
        trainer = spelling.trainer if is_usual else SLIME if layer_spec == SLIME else BRIDGE
        launching.note_launch_line(args, trainer, job.notes)
        container = _distributed if args["ckpt_format"] == "torch_dist" else _per_rank
        weights = container(whole, args, names.wrap if beside else str, job.options.max_shard_size)

        def files() -> list[OutputFile]:
            tracker = plain_file(TRACKER, _RELEASE.encode())
            return [*weights.files(), tracker, *carried_files(content, self.name, job)]

        return Draft(weights.ranks, files, content=mtp.with_copies(model, copies))


def _read_model(checkpoint: Checkpoint, job: Job) -> Model:
    saved: reading.Saved = checkpoint.details
    run, own = reading.read_run(checkpoint, job), saved.arguments.section(config.HF_CONFIG)
    family = run.model.known_family
    run = run._replace(model=spare_rows.with_place_for_values(run.model))
    model = assemble(run.model, run.table, [reading.with_frozen(saved, run, job)])
    model = spare_rows.drop_spare_rows(model, family, has_zeros=own.get(FILLED) is True)
    model = mtp.with_copies(model, mtp.find_copies(model, own.get(mtp.COPIES), job.base))
    return towers.put_together(model, run.towers, job)


def _common_state(args: Document) -> Document:
    """Return what every rank loads alike."""
    return {
        "args": Instance("argparse.Namespace", (), args),
        "checkpoint_version": 3.0,
        "iteration": 0,
    }


def _per_rank(whole: Tensors, args: Document, rename: _Rename, file_size: int | None) -> Draft:
    if file_size:
        raise RefoldError("A rank has one file, so --max-shard-size needs --container torch_dist.")
    stated = Arguments(args, Megatron.name)
    ranks = {
        rank_writing.grid_of(stated).path(place): {rename(name): t for name, t in held.items()}
        for place, held in rank_writing.share_out(whole, stated).items()
    }

    def files() -> list[OutputFile]:
        return [
            write_torch(f"{_RELEASE}/{path}", _common_state(args) | {"model": tensors})
            for path, tensors in ranks.items()
        ]

    return Draft(list(ranks.values()), files)


def _distributed(whole: Tensors, args: Document, rename: _Rename, file_size: int | None) -> Draft:
    stated = Arguments(args, Megatron.name)
    stacks = {rename(key): one for key, one in distributed_writing.stack_up(whole, stated).items()}

    def files() -> list[OutputFile]:
        states = dict.fromkeys(
            map(rename, distributed_writing.list_states(whole, stated)), NO_STATE
        )
        numbered = {"content_metadata": {NUMBERED: True}} if args.get(NUMBERED) else {}
        common, size = _common_state(args) | numbered, file_size or DEFAULT_SHARD_SIZE
        return distributed_writing.step_files(_RELEASE, stacks | states, common, size)

    return Draft([{key: stack.whole() for key, stack in stacks.items()}], files)


LAYOUT = Megatron()
