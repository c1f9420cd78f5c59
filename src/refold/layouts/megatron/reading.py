"""What models and adapters share on the way in: the facts, the vocabulary, and frozen tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.catalog import wrappers
from refold.containers.documents import read_json
from refold.layouts.common import hf_folder
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.reconcile import check_conditions
from refold.layouts.common.resolve_config import describe
from refold.layouts.megatron import config, distributed, spare_rows
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.finding import BRIDGE_CONFIG, TRACKER, Found, find
from refold.layouts.megatron.per_rank import Ranks
from refold.layouts.megatron.towers import WHOLE_CONFIG
from refold.layouts.megatron.value_head import count_labels
from refold.model.config import TIED
from refold.model.facts import differences
from refold.model.job import Base, Job
from refold.model.mapping.slots import slots
from refold.model.model import Model, Origin
from refold.model.parts.heads import KIND
from refold.model.roles import HEAD
from refold.model.rows import Table
from refold.spellings.megatron import hybrid, names, slime
from refold.spellings.megatron.cuts import LABELS, LANGUAGE
from refold.spellings.megatron.specs import InMegatron
from refold.storage.blob import Blob
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors
from refold.tokenizers.from_files import token_count
from refold.tokenizers.side_files import special_tokens

# Arguments that `--set` may supply or correct, because HF has no name for them.
SETTINGS = ("rotary_interleaved", "layernorm_zero_centered_gamma", "moe_router_pre_softmax")
_CONTEXT = "max_position_embeddings"
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
}


@dataclass(frozen=True)
class Saved:
    """The `details` of a checkpoint."""

    found: Found
    arguments: Arguments
    per_rank: Ranks | None


def open_checkpoint(source: Source, job: Job) -> Checkpoint:
    found = source.once(find)
    if found is None:
        raise RefoldError(
            f"{source.name}: holds no Megatron checkpoint. Name the folder that has {TRACKER}, "
            f"{BRIDGE_CONFIG}, the mp_rank folders or the .distcp files."
        )
    if saved := found.distributed:
        per_rank, args = None, found.arguments()
        ranks = [{name: saved.tensor(name) for name in distributed.weight_names(saved)}]
        args = args.with_values({LABELS: count_labels(ranks, args)})
        has_training_state = any(not names.is_bookkeeping(n) for n in {*saved.names} - {*ranks[0]})
        _require_whole_tensors(args)
    else:
        per_rank = Ranks(found)
        args, ranks = per_rank.arguments, [file.stored for file in per_rank.files.values()]
        has_training_state = any(file.has_training_state for file in per_rank.files.values())
    if has_training_state:
        job.notes.add("info", "Left out the optimizer's and the trainer's state, unread.")
    given = {
        key: job.setting(key, None, (True, False)) for key in SETTINGS if key in job.options.set
    }
    for key, value in given.items():
        if args.get(key) not in (None, value):
            job.notes.edited(key)
    return Checkpoint(source, ranks, details=Saved(found, args.with_values(given), per_rank))


def _require_whole_tensors(args: Arguments) -> None:
    kind = args.get("ckpt_format")
    if (
        kind in ("torch_dcp", "fsdp_dtensor")
        and (args.count("tensor_model_parallel_size") or 1) > 1
    ):
        raise RefoldError(
            f"{args.where}: refold does not know the order of rows in a {kind} checkpoint of "
            "several tensor-parallel ranks. Save it as torch_dist."
        )


def join_ranks(checkpoint: Checkpoint, job: Job) -> Tensors:
    saved: Saved = checkpoint.details
    if saved.per_rank is None:
        return checkpoint.ranks[0]
    base = _base(job)
    return saved.per_rank.join(
        saved.arguments.count("num_layers") or (base.layers if base else None)
    )


class Run(NamedTuple):
    """A run's language model, with its tensors apart."""

    model: Model
    table: Table
    stored: Tensors  # under the table's names, and without padding
    towers: Tensors


def read_run(checkpoint: Checkpoint, job: Job) -> Run:
    """Return what a checkpoint describes, and its tensors, whichever modules saved them."""
    saved: Saved = checkpoint.details
    stored, args = rename_to_table(checkpoint, job)
    towers: Tensors = {}
    if any(names.WRAPPED in name for name in checkpoint.ranks[0]):
        towers = {name: stored.pop(name) for name in [*stored] if not name.startswith(LANGUAGE)}
    spelling, model = _describe(args, stored, saved.found.side_files(), job)
    if any("_layers." in name for name in stored):
        stored = distributed.number_by_layer(stored, model.facts.get("layer_types") or ())
    if is_slimes := slime.has_its_names(stored):
        stored = slime.move_rotated_rows(stored, model.facts, to_the_end=False)
    centered = args.get("layernorm_zero_centered_gamma")
    # Where a run does not state a switch, the family's code decides.
    table = spelling.table(
        slime=is_slimes,
        pairs=bool(args.get("rotary_interleaved")) and not model.maths.get("rope_interleave"),
        zero_centered=bool(spelling.family.norm_offset if centered is None else centered),
    )
    stored = _without_padding(stored, model, job.notes)
    if not spelling.family.tower.mtp_depth:
        stored = _without_mtp_layers(stored, spelling.family.name, job.notes)
    return Run(model, table, stored, towers)


def rename_to_table(checkpoint: Checkpoint, job: Job) -> tuple[Tensors, Arguments]:
    """Return a run's tensors and arguments as those of a `GPTModel` on one rank."""
    saved: Saved = checkpoint.details
    stored, args = join_ranks(checkpoint, job), saved.arguments
    if any(name.startswith("language_model.encoder.") for name in stored):
        raise RefoldError(
            f"{checkpoint.source.name}: holds one of Megatron's legacy models, and refold reads "
            "those of megatron-core. Convert it with Megatron-LM's tools/checkpoint first."
        )
    stored = names.in_table_spelling(stored if saved.per_rank else distributed.unstack(stored))
    if not hybrid.is_hybrid(stored, args):
        return stored, args
    pairs = hybrid.has_pairs(stored, args)
    if pairs and args.get(names.PATTERN):
        args = args.with_values(hybrid.join_arguments(args))
    return hybrid.to_table_names(stored, pairs=pairs), args


def _without_mtp_layers(stored: Tensors, family: str, notes: Notes) -> Tensors:
    kept = {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")}
    if len(kept) < len(stored):
        text = f"The run has MTP layers, which refold cannot convert for a {family} model."
        notes.refuse("mtp_layers", f"{text} They change no logit, and would be left out.")
    return kept


def with_saved_base(saved: Saved, job: Job) -> Job:
    """Return the job, with the HF config that a checkpoint has in place of a missing `--base`."""
    if job.base:
        return job
    folder, own = saved.found.hf_folder(), saved.arguments.section(config.HF_CONFIG)
    if folder:
        blob = folder.open(hf_folder.CONFIG)
    elif isinstance(text := own.get(WHOLE_CONFIG), str):
        folder, blob = saved.found.step, Blob.holding(text.encode(errors="replace"))
    else:
        return job

    def no_weights() -> Model:
        raise RefoldError("give the model that the run began from with --base.")

    whole = read_json(blob)
    model = replace(describe(wrappers.language_config(whole), Job()), origin=Origin(HF, whole))
    return replace(job, base=Base(Source(folder), model, no_weights))


def _base(job: Job) -> Model | None:
    described = job.base and job.base.described
    return described if described and described.family else None


def _describe(
    args: Arguments, stored: Tensors, files: dict[str, Blob], job: Job
) -> tuple[InMegatron, Model]:
    """Return the spelling of a run, and its model without tensors."""
    base, given = _base(job), job.fact_overrides
    unstated = (fact for key, fact in _SIZES.items() if not args.get(key) and fact not in given)
    if not base and (missing := list(unstated)):
        raise config.Unsupported(
            f"{args.where}: the saved arguments do not give {listed(missing)}. "
            "Give the HF model that the run began from, or a folder with its config, with --base."
        )
    spelling, stated, guesses = config.read_config(args, stored, base, given)
    stated = {**special_tokens(files), **stated, **_vocabulary(args, stored, files, job)}
    if base and _CONTEXT not in job.fact_overrides:
        stated |= _longer_context(stated.get(_CONTEXT), base.facts[_CONTEXT], job.notes)
    model = describe(config.with_own_keys(spelling.family, stated), job, guesses)
    if model.family is not spelling.family:
        raise config.Unsupported(f"{args.where}: its arguments fit no class of transformers.")
    check_conditions(model, config.engine_of(spelling), job.notes)
    if base and model.family:
        expected = {key.partition(".")[0] for key in job.fact_overrides}
        expected |= {TIED, LABELS, KIND} if args.get(LABELS) else set()
        for key, ours, theirs in differences(model.maths, base.maths):
            if key.partition(".")[0] not in expected:
                job.notes.add(
                    "warning",
                    f"The run had {key}={json.dumps(ours):.80}, which was kept. "
                    f"The base has {json.dumps(theirs):.80}; --set overrides both.",
                )
    return spelling, replace(model, files=files)


def _longer_context(run: int | None, base: int | None, notes: Notes) -> dict[str, int]:
    """Return the base's context if it is longer: trainers save that of their own samples."""
    if not (run and base and run < base):
        return {}
    notes.add("info", f"The run had {_CONTEXT}={run}. The base's longer {base} was kept.")
    return {_CONTEXT: base}


def _vocabulary(
    args: Arguments, stored: Tensors, files: Mapping[str, Blob], job: Job
) -> dict[str, int]:
    """Return the size of the vocabulary. Rows are cut only if they are shown to be padding.

    HF configs often round the tokenizer's size up, so the larger size that fits is taken.
    """
    base, head = _base(job), None if args.get(LABELS) else stored.get(names.OUTPUT)
    embedding = stored.get(names.EMBEDDING) or head
    own = args.count("vocab_size")
    sizes = [size for size in (own, base and base.facts["vocab_size"]) if size]
    if embedding is None or "vocab_size" in job.fact_overrides:
        return {"vocab_size": max(sizes)} if sizes else {}
    rows = embedding.rows
    size = max((size for size in sizes if size <= rows), default=own)
    if not sizes:
        doubt = "The files do not state the size of the vocabulary"
    elif not size or size >= rows:
        return {"vocab_size": size or rows}
    elif not own and not _pads_to(size, rows, args):
        doubt = f"The embedding has more rows than padding makes of the base's {size:,}"
    elif size < (count := token_count(files)) <= rows:
        doubt = f"The run's tokenizer has {count:,} tokens, which is more than {size:,}"
    else:
        return {"vocab_size": size}
    remedy = f"To trim it, give {'' if sizes else '--base or '}--set vocab_size=N."
    job.notes.add("warning", f"{doubt}, so all {rows:,} rows were kept, with any padding. {remedy}")
    return {"vocab_size": rows}


def _pads_to(size: int, rows: int, args: Arguments) -> bool:
    unit = args.count("make_vocab_size_divisible_by") or 128
    stated = args.count("tensor_model_parallel_size")
    return any(size + -size % (unit * tp) == rows for tp in ([stated] if stated else (1, 2, 4, 8)))


def _without_padding(stored: Tensors, model: Model, notes: Notes) -> Tensors:
    size, trimmed = model.facts["vocab_size"], dict(stored)
    for name in (names.EMBEDDING, names.OUTPUT):
        if (tensor := stored.get(name)) and len(tensor.shape) == 2 and tensor.rows > size:
            trimmed[name] = ops.take(tensor, 0, range(size))
            notes.add("info", f"Trimmed {tensor.rows - size:,} rows of vocabulary padding", name)
    return trimmed


def with_frozen(saved: Saved, run: Run, job: Job) -> Tensors:
    """Return a run's tensors, with the base's in place of those that it did not save at all."""
    model, table, stored, _ = run
    keys = set(model.implied_keys())
    if TIED in model.guessed:
        keys.discard(HEAD)
    absent = [s for s in slots(table, keys, model.geometry, model.layers) if s.name not in stored]
    if not absent:
        return stored
    lacks = f"The checkpoint lacks {listed(slot.name for slot in absent)}."
    if saved.per_rank and saved.per_rank.may_lack_ranks:
        path = list(saved.per_rank.files.values())[-1].path
        raise RefoldError(f"{lacks}\nThe ranks that come after {path} may be missing.")
    if job.base is None:
        raise RefoldError(
            f"{lacks}\nIf the run froze them, give the model that it began from with --base."
        )
    try:
        frozen = job.base.load()
    except RefoldError as error:
        raise RefoldError(f"{lacks}\nThe base cannot supply them: {error}") from error
    last = {key for key in keys if key.layer == model.layers - 1}
    counted = saved.arguments.count("num_layers") or "num_hidden_layers" in job.fact_overrides
    if not counted and last <= {key for slot in absent for key in slot.keys}:
        job.notes.refuse(
            "frozen_layers",
            "The checkpoint has no tensor of the base's last layer, which would be copied from "
            "the base. If the run pruned layers, give their number: --set num_hidden_layers=N.",
        )
    offered = spare_rows.fill_spare_rows(frozen.with_head())[0].tensors if frozen.family else {}
    filled = dict(stored)
    for slot in absent:
        for key in slot.keys:
            if key not in offered or offered[key].shape != model.geometry.shape(key):
                raise RefoldError(f"{lacks}\nThe base lacks {key} too, or has it in another shape.")
        filled[slot.name] = slot.write(offered)
        job.notes.add("warning", "Copied from the base, as the run did not save them", slot.name)
    return filled
