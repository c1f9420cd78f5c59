"""`nemo` and `nemo-canonical`: LoRA in a .nemo archive, at any parallel size."""

from collections.abc import Collection
from dataclasses import dataclass

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document, read_yaml
from refold.containers.output import OutputFile, plain_file
from refold.containers.shards import read_weight_file
from refold.containers.tar import unpacked_folder, write_tar
from refold.containers.torch_writer import write_torch
from refold.layouts.common.adapter_base import leave_files, stated_alpha
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.rank_files import Grid
from refold.layouts.nemo import archive as nemo_archive
from refold.layouts.nemo import config as nemo_config
from refold.layouts.nemo import modules as nemo_modules
from refold.layouts.nemo.archive import CONFIG, MCORE, TUNING, WEIGHTS, A, B
from refold.layouts.nemo.modules import CANONICAL_TABLE, FUSED_TABLE, target_module
from refold.lora import fusing
from refold.model.adapter import ALPHA, Adapter, Target, Update, checked_update
from refold.model.config import lookup
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.slots import Slot
from refold.model.model import Model, Origin
from refold.model.rows import Table
from refold.storage.folder import Source
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

_NEMO_KEYS = {"peft", "mcore_gpt", nemo_archive.TP}


@dataclass(frozen=True)
class _NemoOrigin(Origin):
    stack: str = MCORE


@dataclass(eq=False)
class Nemo(Layout[Adapter]):
    """Either reads both variants."""

    name: str
    summary: str
    variant: str
    table: Table
    kind = "adapter"
    flags = ("tp", "pp")
    settings = (ALPHA,)

    def holds(self, family: Family) -> bool:
        return True

    def detect(self, source: Source) -> str | None:
        folder = source.once(unpacked_folder)
        if folder is source.folder and not (
            source.file in (None, CONFIG, WEIGHTS) and folder.has(CONFIG)
        ):
            return None
        files = nemo_archive.weight_files(folder)
        if folder.has("model_weights/") or not (files or folder.has(CONFIG)):
            return None
        if not files and not _NEMO_KEYS & source.once(_config).keys():
            return None  # LitGPT, for one, has a file of that name too
        names = list(source.once(_first_rank))
        if any("word_embeddings" in name for name in names):
            return None
        stated = lookup(source.once(_config), f"{TUNING}.variant") == "canonical"
        fused = any("lora_kqv_adapter" in name for name in names)
        unfused = any("lora_unfused" in name for name in names) or (stated and not fused)
        return (
            f"it has {CONFIG} and no base weights"
            if unfused == (self.table is CANONICAL_TABLE)
            else None
        )

    def open(self, source: Source, job: Job) -> Checkpoint:
        folder, config = source.once(unpacked_folder), source.once(_config)
        grid, paths = nemo_archive.grid_of(folder, config)
        ranks = [read_weight_file(folder.open(name))[0] for name in paths]
        return Checkpoint(source, ranks, config, details=grid)

    def read(self, checkpoint: Checkpoint, job: Job) -> Adapter:
        folder, config = checkpoint.source.once(unpacked_folder), checkpoint.config or {}
        where, grid = folder.name, checkpoint.details
        nemo_config.require_plain_lora(config, where)
        facts = nemo_config.stated_facts(config, where, job.fact_overrides)
        layers = facts["num_hidden_layers"]
        shares, stack = nemo_archive.shares_of(
            checkpoint.ranks, grid, config, layers, where, job.notes
        )
        gated = nemo_modules.is_gated(shares, config, facts["intermediate_size"])
        base = nemo_config.base_of(config, facts, gated, where, job)
        slots = nemo_modules.slots_by_place({**FUSED_TABLE, **CANONICAL_TABLE}, base, config, stack)
        if strangers := [f"{m} of layer {layer}" for layer, m in shares.keys() - slots.keys()]:
            raise RefoldError(
                f"{where}: holds {listed(sorted(strangers), 3)}, which is not a LoRA module that "
                f"refold can place in a {base.known_family.name} model."
            )
        nemo_archive.check_layers(shares, config, grid, layers, where, job.notes)
        stated = {key: lookup(config, f"{TUNING}.{key}") for key in ("alpha", "adapter_dim")}
        updates: dict[Target, Update] = {}
        for place, factors in sorted(shares.items()):
            slot = slots[place]
            a, b = nemo_modules.join_factors(slot, factors[A], factors[B])
            alpha = stated_alpha(b.cols if stated["alpha"] is None else stated["alpha"], where, job)
            update = checked_update(f"{where}: {slot.name}", a, b, alpha)
            if stated["adapter_dim"] not in (None, update.rank):
                raise RefoldError(
                    f"{where}: {slot.name} has rank {update.rank}, but adapter_dim is "
                    f"{stated['adapter_dim']!r:.40}, so its scale is unknown."
                )
            if any(key in updates for key in slot.keys):
                raise RefoldError(f"{where}: holds {slot.name} both fused and unfused.")
            updates.update(fusing.unfuse(slot, update).items())
        files = {name: folder.open(name) for name in nemo_archive.other_files(folder)}
        return Adapter(
            base, updates, files=files, origin=_NemoOrigin(FUSED.name, config, stack=stack)
        )

    def write(self, content: Adapter, job: Job) -> Draft:
        fusing.require_plain(content, self.name)
        base, grid = content.base, nemo_archive.new_grid(job.options.tp, job.options.pp)
        again = content.origin.layout == FUSED.name
        stack = content.origin.stack if isinstance(content.origin, _NemoOrigin) else MCORE
        config = dict(content.origin.config or {}) if again else nemo_config.fresh_config(base)
        config["mcore_gpt"] = stack == MCORE
        slots = self._choose_slots(content, config, stack, grid, job.notes)
        present = {
            slot.name: fusing.fuse(slot, content.updates, job)
            for slot in slots.values()
            if any(key in content.updates for key in slot.keys)
        }
        updates = fusing.with_one_rank(present, job.notes, grid.tp)
        first, each = next(iter(updates.values())), base.layers // grid.pp
        stored: list[Tensors] = [{} for _ in grid.places()]
        for (layer, module), slot in slots.items():
            if slot.name not in updates:
                job.notes.add("info", "Filled the parts that have no update with zeros", slot.name)
            update = updates.get(slot.name) or fusing.no_update(slot, first)
            name = f"model.{stack}.layers.{layer % each}.{module}"
            for rank in range(grid.tp):
                a, b = nemo_modules.share(slot, update, rank, grid.tp)
                factors = {f"{name}.{A}.weight": a, f"{name}.{B}.weight": b}
                stored[layer // each * grid.tp + rank] |= factors
        ranks = [fusing.cast_factors(tensors, job, self.name) for tensors in stored]
        layers = sorted({layer for layer, _ in slots})
        targets = dict.fromkeys(target_module(slot) for slot in slots.values())
        selection = layers if len(layers) < base.layers else None
        config = nemo_config.with_adapter(config, grid, first, self.variant, targets, selection)
        if not again:
            leave_files(content, job.notes)
            job.notes.add(
                "warning",
                f"{CONFIG} gives only the model's sizes. Restore the base model, and add this with "
                "load_adapters: megatron_gpt_generate.py would build the model from that file.",
            )
        packed = job.output_name.lower().endswith(".nemo")

        def files() -> list[OutputFile]:
            import yaml

            members = [plain_file(CONFIG, yaml.safe_dump(config, sort_keys=False).encode())]
            members += map(write_torch, map(grid.path, grid.places()), ranks)
            members += (plain_file(name, blob) for name, blob in content.files.items() if again)
            return [write_tar(job.output_name, members)] if packed else members

        return Draft(ranks, files, not packed)

    def _choose_slots(
        self, adapter: Adapter, config: Document, stack: str, grid: Grid, notes: Notes
    ) -> dict[tuple[int, str], Slot]:
        """Return the modules to write: NeMo builds every target in every selected layer."""
        base = adapter.base
        if base.layers % grid.pp:
            raise RefoldError(
                f"{grid.pp} stages cannot share {base.layers} layers evenly. Choose another --pp."
            )
        slots = nemo_modules.slots_by_place(self.table, base, config, stack)
        placed = {key for slot in slots.values() for key in slot.keys}
        if lost := [target for target in adapter.updates if target not in placed]:
            raise RefoldError(
                f"The {self.name} layout has no place for an update of {listed(lost, 3)}. "
                "Merge the adapter with --lora instead."
            )
        touched = [s for s in slots.values() if any(key in adapter.updates for key in s.keys)]
        layers, targets = {s.keys[0].layer for s in touched}, set(map(target_module, touched))
        if self.table is CANONICAL_TABLE and (needs := _canonical_needs(base, stack, targets)):
            text = f"NeMo loads a canonical adapter only if {needs}. For this one, use --to nemo."
            notes.refuse("variant", text)
        for slot in touched:
            nemo_modules.require_divisible(slot, grid.tp)
        return {
            place: slot
            for place, slot in slots.items()
            if place[0] in layers and target_module(slot) in targets
        }


def _canonical_needs(base: Model, stack: str, targets: Collection[str]) -> str | None:
    """Return what NeMo's unfused modules assume (parallel_adapters.py), if this model lacks it."""
    facts = base.facts
    if stack != MCORE:
        return "the model is megatron-core's"
    width = facts["head_dim"] * facts["num_attention_heads"]
    if "attention_qkv" in targets and width != facts["hidden_size"]:
        return "the heads add up to the hidden size"
    return "the MLP has a gate" if "mlp_fc1" in targets and not base.geometry.has("gate") else None


def _config(source: Source) -> Document:
    config = read_yaml(source.once(unpacked_folder).open(CONFIG))
    for wrapper in ("cfg", "model"):
        if "hidden_size" not in config and isinstance(config.get(wrapper), dict):
            config = config[wrapper]
    return config


def _first_rank(source: Source) -> Tensors:
    folder = source.once(unpacked_folder)
    files = nemo_archive.weight_files(folder)
    return read_weight_file(folder.open(files[min(files)]))[0] if files else {}


FUSED = Nemo("nemo", "NeMo LoRA archives, with q, k and v in one adapter", "nemo", FUSED_TABLE)
CANONICAL = Nemo(
    "nemo-canonical", "the same, with an adapter for each projection", "canonical", CANONICAL_TABLE
)
