"""`mlx`: the adapters that `mlx_lm.lora` trains, under the names of mlx-lm's modules."""

import re
from collections import defaultdict
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.catalog.wrappers import is_wrapper
from refold.containers.documents import Document, json_file, read_json
from refold.containers.shards import read_set, write_weight_file
from refold.layouts.common.adapter_base import base_model, leave_files, stated_alpha
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.mlx.names import MLX
from refold.layouts.mlx.reading import prefixes_among, stored_family
from refold.lora import fusing, naming
from refold.lora.stored_names import require_found
from refold.model.adapter import ALPHA, Adapter, Target, Update, checked_update
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Model, Origin
from refold.model.multimodal import OUTSIDE
from refold.model.roles import EMBED, HEAD, Key
from refold.model.spelling import Spelling
from refold.spellings.mlx import in_mlx, is_module, mlx_table
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.tensor import Tensor, Tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapters.safetensors"
_A, _B, _MAGNITUDE = "lora_a", "lora_b", "m"
_METHOD, _PARAMETERS = "fine_tune_type", "lora_parameters"
_EMBEDDING = re.compile(r"\.(embed_(tokens|in)\w*|embeddings|w[tp]e)$")  # `with_roles` checks this
_UP_TO_THE_LAYER = re.compile(r"^.*?\.\d+\.")


class MlxAdapter(Layout[Adapter]):
    name = MLX
    summary = "LoRA and DoRA as mlx-lm trains and loads them"
    kind = "adapter"
    settings = (ALPHA,)

    def holds(self, family: Family) -> bool:
        return in_mlx(family) is not None

    def detect(self, source: Source) -> str | None:
        if source.file not in (None, CONFIG):  # those of earlier steps have a number first
            return f"it is named {source.file}" if str(source.file).endswith(WEIGHTS) else None
        beside_a_model = source.file is None and source.folder.has("config.json")
        return f"it has {WEIGHTS}" if source.folder.has(WEIGHTS) and not beside_a_model else None

    def open(self, source: Source, job: Job) -> Checkpoint:
        folder = source.folder
        weights = read_set(folder, WEIGHTS if source.file in (None, CONFIG) else str(source.file))
        config = read_json(folder.open(CONFIG)) if folder.has(CONFIG) else None
        return Checkpoint(source, [weights.tensors], config, weights)

    def read(self, checkpoint: Checkpoint, job: Job) -> Adapter:
        config, [stored], where = checkpoint.config or {}, checkpoint.ranks, checkpoint.source.name
        base, origin = base_model(job), Origin(MLX, config)
        if not stored:
            raise RefoldError(f"{where}: the adapter is empty, it holds no LoRA factors.")
        if config.get(_METHOD) == "full":
            adapter = Adapter(base, {}, dict(stored.items()), origin=origin)
        else:
            adapter = Adapter(base, _updates(stored, config, where, job), origin=origin)
        if base.family is None:
            named = {"base_model_name_or_path": config.get("model")}
            return replace(adapter, description=named, hf_names=False)
        in_family = stored_family(base).spelling(MLX)
        spelling = naming.Naming(mlx_table(stored_family(base)), prefixes_among(stored, base))
        adapter = naming.with_roles(adapter, base, spelling)
        strangers = [t for t in (*adapter.updates, *adapter.saved) if isinstance(t, str)]
        require_found(strangers, naming.stored_names(base, spelling), where)
        if _shares_its_head(base, in_family) and EMBED in adapter.updates:
            as_head = replace(adapter.updates[EMBED], by_columns=False)
            return replace(adapter, updates={**adapter.updates, HEAD: as_head})
        return adapter

    def write(self, content: Adapter, job: Job) -> Draft:
        content = fusing.without_frozen_copies(content, job)
        undirected = {t: replace(u, magnitude=None) for t, u in content.updates.items()}
        fusing.require_plain(replace(content, updates=undirected), MLX)
        base, in_family = content.base, stored_family(content.base).spelling(MLX)
        by_role = _loadable(content, in_family)
        is_own_wrapper = base.origin.layout == MLX and is_wrapper(base.origin.config)
        prefixes = in_family.prefixes or (OUTSIDE if is_own_wrapper else ())
        spelling = naming.Naming(mlx_table(stored_family(base)), prefixes)
        found = fusing.touched_slots(spelling.table, base, by_role, MLX)
        fused = {_module(spelling.name(slot)): fusing.fuse(slot, by_role, job) for slot in found}
        updates = fusing.with_one_rank(fused, job.notes)
        stored = {f"{m}.{leaf}": t for m, u in updates.items() for leaf, t in _factors(u).items()}
        tensors = fusing.cast_factors(stored, job, MLX)
        layers = (slot.keys[0].layer for slot in found)
        first = min((layer for layer in layers if layer is not None), default=0)
        config = _config(updates, base.layers - first, content.description)
        leave_files(content, job.notes)
        return Draft(
            [tensors],
            lambda: [write_weight_file(WEIGHTS, tensors, MLX), json_file(CONFIG, config)],
            content=content,
        )


def _shares_its_head(base: Model, spelling: Spelling) -> bool:
    """Return whether mlx-lm runs the embedding as the head, with any update of it."""
    return bool(base.facts.get(TIED)) and spelling.head != "stored"


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _updates(stored: Tensors, config: Document, where: str, job: Job) -> dict[Target, Update]:
    modules: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        modules[module][leaf] = tensor
    if odd := [m for m, held in modules.items() if held.keys() - {_MAGNITUDE} != {_A, _B}]:
        raise RefoldError(f"{where}: {listed(odd, 3)} is not a pair of {_A} and {_B}.")
    parameters = config.get(_PARAMETERS)
    scale = parameters.get("scale") if isinstance(parameters, dict) else None
    updates = {f"{module}.weight": _update(module, held) for module, held in modules.items()}
    rank = next(iter(updates.values())).rank
    alpha = stated_alpha(scale * rank if isinstance(scale, int | float) else scale, where, job)
    return {name: fusing.with_alpha_for(update, alpha / rank) for name, update in updates.items()}


def _update(module: str, held: Tensors) -> Update:
    a, b, magnitude = held[_A], held[_B], held.get(_MAGNITUDE)
    is_embedding = _EMBEDDING.search(module) is not None
    if len(a.shape) == 3:
        update = checked_update(module, a, b, 1, axes=3)
    else:
        update = replace(checked_update(module, b, a, 1), by_columns=True)
        update = update if is_embedding else update.transposed()
    if magnitude is None:
        return update
    if is_embedding:
        raise RefoldError(
            f"{module}: mlx-lm's DoRA scales an embedding by token, which no other layout does. "
            "Merge it with mlx_lm.fuse."
        )
    if magnitude.shape != update.shape[:-1] or len(a.shape) == 3:
        raise RefoldError(
            f"{module}: its magnitude {magnitude} does not have one value per output."
        )
    return replace(update, magnitude=magnitude)


def _loadable(adapter: Adapter, spelling: Spelling) -> dict[Target, Update]:
    """Return the updates to store, or refuse those that mlx-lm would apply otherwise."""
    updates = dict(adapter.updates)
    by_role = [key for key in updates if isinstance(key, Key)]
    has_magnitude = {update.magnitude is not None for update in updates.values()}
    cause = None
    if _shares_its_head(adapter.base, spelling):
        embedding, head = updates.get(EMBED), updates.pop(HEAD, None)
        if (embedding and replace(embedding, by_columns=False)) != head:
            cause = "gives a tied embedding and head one update, and this adapter does not"
    if fixed := [key for key in by_role if not is_module(stored_family(adapter.base), key.role)]:
        cause = f"cannot adapt {listed(fixed, 2)}"
    elif len(has_magnitude) > 1:
        cause = "takes DoRA for all modules or for none"
    elif any(u.magnitude and u.by_columns for u in updates.values()):
        cause = "scales an embedding by token under DoRA, and this adapter by channel"
    if cause:
        raise RefoldError(f"mlx-lm {cause}. Merge the adapter with --lora instead.")
    return updates


def _factors(update: Update) -> dict[str, Tensor]:
    """Return the factors as mlx-lm has them, which multiplies from the right except in a stack."""
    if len(update.shape) == 3:
        return {_A: update.a, _B: update.b}
    if update.by_columns:
        return {_A: update.b, _B: update.a}
    factors = {_A: ops.transpose(update.a), _B: ops.transpose(update.b)}
    return factors | ({_MAGNITUDE: update.magnitude} if update.magnitude else {})


def _config(updates: dict[str, Update], last_layers: int, description: Document) -> Document:
    """Return the adapter's config.

    mlx-lm adapts each listed module in the last layers. One with no factors stays as it is.
    """
    update = next(iter(updates.values()))
    parameters = {
        "rank": update.rank,
        "scale": update.scale,
        "dropout": description.get("lora_dropout") or 0.0,
        "keys": sorted({_UP_TO_THE_LAYER.sub("", module) for module in updates}),
    }
    method = "dora" if update.magnitude else "lora"
    return {_METHOD: method, "num_layers": last_layers, _PARAMETERS: parameters}


LAYOUT = MlxAdapter()
