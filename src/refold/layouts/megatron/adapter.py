"""`megatron` adapters: LoRA and DoRA as NeMo 2 and Megatron-Bridge save them."""

import re
from collections import defaultdict
from typing import Any

from refold.basics.errors import RefoldError, listed
from refold.catalog import wrappers
from refold.containers.documents import Document
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import DEFAULT_SHARD_SIZE
from refold.layouts.common.adapter_base import stated_alpha
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.megatron import finding, reading, writing
from refold.layouts.megatron.arguments import Arguments
from refold.layouts.megatron.distributed_writing import NO_STATE, list_states, stack_up, step_files
from refold.layouts.megatron.spare_rows import with_place_for_values
from refold.lora import fusing
from refold.model.adapter import SETTINGS, Adapter, Target, Update
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.slots import Slot
from refold.model.model import Model, Origin
from refold.model.roles import WEIGHT, Key
from refold.model.rows import Row, Table, as_row, only
from refold.model.traits import Trait
from refold.spellings.megatron import hybrid, names
from refold.spellings.megatron.specs import HYBRID, LAYER_SPEC, in_megatron
from refold.storage.folder import Source
from refold.tensors.tensor import Tensor, Tensors

A, B, MAGNITUDE = "linear_in.weight", "linear_out.weight", "weight_magnitude"
_FACTOR = re.compile(
    rf"(?P<module>.*)\.adapter(?P<part>\.adapter_[a-z]+)?\.(?P<factor>{A}|{B}|{MAGNITUDE})"
)
_SECTIONS = ("peft", "model_transform")  # Megatron-Bridge's and NeMo 2's
_DEFAULT_ALPHA = 32
_SHARES = "share_expert_adapters"  # by default, a group of experts has one adapter
_GROUPED, _SHARED = ".experts.experts.", ".local_experts.linear_"
_UNSUMMED = "an adapter on experts that ranks cut does not sum its low rank over those ranks"
_STEP = "iter_0000000"
# What Megatron-Bridge looks up in run_config.yaml before it loads any tensor.
_ONE_RANK = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
_SAVED = {"save_optim": False, "save_rng": False, "fully_parallel_save": False}


class MegatronAdapter(Layout[Adapter]):
    name = "megatron"
    summary = "LoRA in a distributed checkpoint, as NeMo 2 and Megatron-Bridge save it"
    kind = "adapter"
    settings = (*SETTINGS, *reading.SETTINGS, LAYER_SPEC)

    def holds(self, family: Family) -> bool:
        return bool(family.spellings("megatron"))

    def detect(self, source: Source) -> str | None:
        found = source.once(finding.find)
        if found and found.distributed and any(".adapter." in n for n in found.distributed.names):
            return f"{found.evidence}, with adapters"
        return None

    def open(self, source: Source, job: Job) -> Checkpoint:
        return reading.open_checkpoint(source, job)

    def read(self, checkpoint: Checkpoint, job: Job) -> Adapter:
        saved: reading.Saved = checkpoint.details
        job = reading.with_saved_base(saved, job)
        where = checkpoint.source.name
        model, table, stored, towers = reading.read_run(checkpoint, job)
        base, stored = with_place_for_values(model), _for_each_expert(stored, model) | towers
        slots = {s.name: s for s in fusing.model_slots({**table, **_canonical(table)}, base)}
        section = _section(saved.found)
        alpha = stated_alpha(section.get("alpha", _DEFAULT_ALPHA) if section else None, where, job)
        modules: dict[str, Tensors] = defaultdict(dict)
        whole: dict[Target, Tensor] = {}
        for name, tensor in stored.items():
            match = _FACTOR.fullmatch(name)
            target = f"{match['module']}{match['part'] or ''}.{WEIGHT}" if match else name
            if target not in slots:
                raise RefoldError(
                    f"{where}: holds {name:.200}, which refold cannot place in this "
                    f"{base.known_family.name} model. Merge the adapter with the trainer instead."
                )
            if match:
                modules[target][match["factor"]] = tensor
            else:
                whole.update(slots[target].read(tensor).items())
        updates: dict[Key, Update] = {}
        for target, factors in modules.items():
            _require_same_maths(checkpoint, slots[target], factors, base)
            update = _update(factors, alpha, f"{where}: {target}")
            parts = fusing.unfuse(slots[target], update)
            if not updates.keys().isdisjoint(parts):
                raise RefoldError(f"{where}: {target} has both a fused and a canonical adapter.")
            updates.update(parts.items())
        description: Document = {}
        if isinstance(model_name := saved.arguments.get("hf_model_id"), str):
            description["base_model_name_or_path"] = model_name
        if isinstance(dropout := section.get("dropout"), float):
            description["lora_dropout"] = dropout
        used: dict[Target, Update] = {k: u for k, u in updates.items() if model.geometry.get(k)}
        return Adapter(model, used, whole, description, origin=Origin(self.name))

    def write(self, content: Adapter, job: Job) -> Draft:
        fusing.require_plain(content, self.name)
        base, spelling = content.base, in_megatron(content.base)
        args, updates = writing.core_arguments(base, job.notes), _fuse(content, job)
        factors = {
            f"{module}.adapter.{name}": factor
            for module, update in updates.items()
            for name, factor in ((A, update.a), (B, update.b))
        }
        factors = fusing.cast_factors(factors, job, self.name)
        wrapped = _is_for_a_multimodal_run(job)
        rename = names.wrap if wrapped else str
        usual = spelling.usual_layer_spec(has_towers=wrapped)
        if job.setting(LAYER_SPEC, usual, spelling.layer_specs) == HYBRID:
            factors, args = hybrid.to_hybrid(factors, args)
        run_args = Arguments(args | {names.IMPLEMENTATION: names.ENGINE}, self.name)
        stacks = {rename(key): one for key, one in stack_up(factors, run_args).items()}
        first = next(iter(updates.values()))
        peft = {
            "_target_": "megatron.bridge.peft.lora.LoRA",
            "dim": first.rank,
            "alpha": first.alpha,
            "dropout": content.description.get("lora_dropout", 0.0),
            "target_modules": sorted({_target(module, base, wrapped) for module in updates}),
        }
        if any(map(names.EXPERT.search, updates)):
            peft[_SHARES] = False
        if any(key.role == "expert_down" for key in content.updates if isinstance(key, Key)):
            key = "expert_tensor_parallel_size"
            job.notes.caveat(key, f"Run it with {key} 1: {_UNSUMMED}.")

        def files() -> list[OutputFile]:
            import yaml

            run = yaml.safe_dump({"model": args | _ONE_RANK, "peft": peft, "checkpoint": _SAVED})
            # The adapter of a group of experts is two bare tensors, with no FP8 history.
            states = (key for key in list_states(factors, run_args) if _GROUPED not in key)
            values: dict[str, Any] = stacks | dict.fromkeys(map(rename, states), NO_STATE)
            return [
                *step_files(_STEP, values, {"checkpoint_version": 3.0}, DEFAULT_SHARD_SIZE),
                plain_file(f"{_STEP}/{finding.BRIDGE_CONFIG}", run.encode()),
                plain_file(finding.TRACKER, b"0"),
            ]

        return Draft([{key: stack.whole() for key, stack in stacks.items()}], files)


def _for_each_expert(stored: Tensors, base: Model) -> Tensors:
    """Return the tensors, with a factor that all experts share under the name of each."""
    experts = range(base.facts.get("num_local_experts") or 0)
    return names.unique(
        (name.replace(_SHARED, f".local_experts.{expert}.linear_"), tensor)
        for name, tensor in stored.items()
        for expert in (experts if _SHARED in name else [0])
    )


def _is_for_a_multimodal_run(job: Job) -> bool:
    outer = job.base and job.base.described and job.base.described.origin.config
    return bool(outer and wrappers.is_wrapper(outer)) and not job.options.text_only


def _target(module: str, base: Model, wrapped: bool) -> str:
    """Return the pattern by which Megatron-Bridge's LoRA finds this module, and no other kind."""
    own, depth = module.rpartition(".")[2], base.known_family.tower.mtp_depth
    if base.known_family.sparse and own.startswith("linear_fc"):
        own = "mlp." + re.sub(r"local_experts\.\d+\.", "", module.partition(".mlp.")[2])
    elif not (wrapped or (depth and base.facts.get(depth))):  # whose modules have these names too
        return own
    return f"*{names.WRAPPED * wrapped}decoder.layers.*.{own}"


def _canonical(table: Table) -> Table:
    """Return the rows of canonical LoRA, which gives each role of a fused module an adapter."""
    return {
        f"{name}.adapter_{role.removeprefix('expert_')}": Row((role,), order=row.order)
        for name, row in zip(table, map(as_row, table.values()), strict=True)
        for role in row.roles
        if len(row.roles) > 1
    }


def _section(found: finding.Found) -> Document:
    _, document = found.yaml() or ("", {})
    return next((s for key in _SECTIONS if isinstance(s := document.get(key), dict)), {})


def _update(factors: Tensors, alpha: float, where: str) -> Update:
    if missing := [name for name in (A, B) if name not in factors]:
        raise RefoldError(f"{where}: its adapter lacks {listed(missing)}.")
    a, b, magnitude = factors[A], factors[B], factors.get(MAGNITUDE)
    matrices = len(a.shape) == len(b.shape) == 2 and a.rows == b.cols > 0
    if not matrices or (magnitude and magnitude.shape != (b.rows,)):
        shapes = listed(f"{name} {list(tensor.shape)}" for name, tensor in factors.items())
        raise RefoldError(f"{where}: the shapes of its adapter do not fit together ({shapes}).")
    return Update(a, b, alpha, magnitude=magnitude)


def _require_same_maths(checkpoint: Checkpoint, slot: Slot, factors: Tensors, base: Model) -> None:
    """Refuse the adapters with which the trainer computed something other than W + BA."""
    saved: reading.Saved = checkpoint.details
    ranks = saved.arguments.count("tensor_model_parallel_size")
    is_nemo_2 = next(iter(checkpoint.ranks[0])).startswith("module.")
    several_groups_a_rank = base.facts.get("num_key_value_heads", 1) > (ranks or 1)
    cuts_experts = (saved.arguments.count("expert_tensor_parallel_size") or ranks or 1) > 1
    reason = None
    if MAGNITUDE in factors and ranks != 1:
        reason = "DoRA with tensor parallelism takes its norms rank by rank"
    elif is_nemo_2 and several_groups_a_rank and slot.row.roles in (("q",), ("k",), ("v",)):
        reason = "NeMo 2's canonical LoRA adds q, k and v to rows that belong to other heads"
    elif slot.row.roles == ("expert_down",) and cuts_experts:
        reason = _UNSUMMED
    if reason:
        raise RefoldError(
            f"{slot.name}: {reason}, so a plain adapter of these factors would be another model. "
            "Merge the adapter with the trainer, and convert the result."
        )


def _fuse(adapter: Adapter, job: Job) -> dict[str, Update]:
    """Return the update of each module. What one layer adapts, all do, at one rank."""
    base, family = with_place_for_values(adapter.base), adapter.base.known_family
    table = only(
        in_megatron(adapter.base).table(), family.layer_roles - family.roles_with(Trait.ROUTER)
    )
    touched = fusing.touched_slots(table, base, adapter.updates, "megatron")
    if in_mtp := [slot.name for slot in touched if not names.LAYER.search(slot.name)]:
        raise RefoldError(f"refold writes no Megatron adapter of MTP layers ({listed(in_mtp, 2)}).")
    fused = {slot.name: fusing.fuse(slot, adapter.updates, job) for slot in touched}
    fused = fusing.with_one_rank(fused, job.notes)
    rows, like = {slot.row for slot in touched}, next(iter(fused.values()))
    updates = {}
    for slot in fusing.model_slots(table, base):
        if slot.row in rows and slot.part == WEIGHT and names.LAYER.search(slot.name):
            if slot.name not in fused:
                job.notes.add("info", "Filled the layers that have no update with zeros", slot.name)
            module = slot.name.removesuffix(f".{WEIGHT}")
            updates[module] = fused.get(slot.name) or fusing.no_update(slot, like)
    return updates


LAYOUT = MegatronAdapter()
