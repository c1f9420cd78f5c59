"""`gguf`: llama.cpp's adapters, which name their architecture and none of its sizes."""

from collections import Counter, defaultdict
from dataclasses import replace

from refold.basics.errors import RefoldError, listed
from refold.containers.gguf.file import SUFFIX, Gguf
from refold.containers.gguf.parts import write_gguf
from refold.containers.gguf.reader import find_gguf, open_gguf
from refold.containers.gguf.values import Kind, Value, scalar
from refold.containers.shards import WEIGHT_SUFFIXES
from refold.layouts.common.adapter_base import base_model, leave_files, stated_alpha
from refold.layouts.common.folding import find_factors
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.common.reconcile import find_broken
from refold.layouts.gguf.hyperparameters import engine_of
from refold.lora import fusing, naming
from refold.lora.naming import Naming
from refold.lora.stored_names import require_found
from refold.model.adapter import ALPHA, Adapter, Target, Update, checked_update
from refold.model.assumptions import as_assumptions
from refold.model.family import Family
from refold.model.job import Job
from refold.model.model import Model, Origin
from refold.model.roles import EMBED, HEAD
from refold.spellings.gguf.architectures import Architecture, architecture_of, architectures_of
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import float_named
from refold.tensors.tensor import Tensors

_TYPE, _ARCHITECTURE = "general.type", "general.architecture"
_METHOD, _ALPHA = "adapter.type", "adapter.lora.alpha"
_INVOCATION = "adapter.alora.invocation_tokens"
_A, _B = "lora_a", "lora_b"
_EMBEDDING = "token_embd.weight"  # its lora_a is [vocabulary, rank], and its lora_b [hidden, rank]


class GgufAdapter(Layout[Adapter]):
    name = "gguf"
    summary = "what llama.cpp takes with --lora"
    kind = "adapter"
    quants = ("f32", "f16", "bf16")
    settings = (ALPHA,)

    def holds(self, family: Family) -> bool:
        return bool(architectures_of(family))

    def detect(self, source: Source) -> str | None:
        others = [] if source.file else source.folder.names()
        if (
            any(name.endswith(WEIGHT_SUFFIXES) for name in others)
            or len(source.once(find_gguf)) != 1
        ):
            return None
        is_adapter = scalar(source.once(open_gguf).metadata, _TYPE) == "adapter"
        return f"its {_TYPE} is adapter" if is_adapter else None

    def open(self, source: Source, job: Job) -> Checkpoint:
        gguf = source.once(open_gguf)
        return Checkpoint(source, [dict(gguf.tensors)], details=gguf)

    def read(self, checkpoint: Checkpoint, job: Job) -> Adapter:
        where, metadata = checkpoint.source.name, checkpoint.details.metadata
        method = "aLoRA" if _INVOCATION in metadata else scalar(metadata, _METHOD)
        if method != "lora":
            raise RefoldError(f"{where}: the method {method!r:.60} is not a plain LoRA update.")
        alpha = stated_alpha(scalar(metadata, _ALPHA), where, job)
        updates, norms = _updates(checkpoint.ranks[0], alpha, where)
        for name in norms:
            job.notes.add("info", "Left out, since llama.cpp does not apply them", name)
        base, origin = base_model(job), Origin(self.name, metadata=metadata)
        adapter = Adapter(base, updates, origin=origin, hf_names=base.family is not None)
        if base.family is None:
            return adapter
        stated = scalar(metadata, _ARCHITECTURE)
        architecture = next((a for a in architectures_of(base.family) if a.name == stated), None)
        if architecture is None:
            raise RefoldError(
                f"{where}: is for the architecture {stated!r:.60}, and the base is a "
                f"{base.family.name} model."
            )
        _require_unfolded(architecture, base)
        table = architecture.table_for(dict.fromkeys(map(str, updates)), base)
        adapter = naming.with_roles(adapter, base, Naming(table))
        strangers = [t for t in adapter.updates if isinstance(t, str)]
        require_found(strangers, naming.stored_names(base, Naming(table)), where)
        return adapter

    def write(self, content: Adapter, job: Job) -> Draft:
        metadata = dict(content.origin.metadata or {})
        if content.hf_names:
            content = fusing.without_frozen_copies(content, job)
            fusing.require_plain(content, self.name)
            architecture = architecture_of(content.base)
            _require_unfolded(architecture, content.base)
            _require_loadable(content, architecture.spelling.head)
            found = fusing.touched_slots(
                architecture.table, content.base, content.updates, self.name
            )
            updates = {slot.name: fusing.fuse(slot, content.updates, job) for slot in found}
            metadata[_ARCHITECTURE] = Value.of(Kind.STRING, architecture.name)
        else:
            updates = {str(name): update for name, update in content.updates.items()}
        # llama.cpp divides one alpha by the rank of each tensor.
        alpha = Counter(u.scale * u.rank for u in updates.values()).most_common(1)[0][0]
        stored: Tensors = {}
        for name, update in updates.items():
            own = fusing.with_scale(update, alpha / update.rank, name, job.notes)
            a, b = (own.b, ops.transpose(own.a)) if own.by_columns else (own.a, own.b)
            stored |= {f"{name}.{_A}": a, f"{name}.{_B}": b}
        dtype = job.options.dtype or float_named(job.options.quant)
        tensors = fusing.cast_factors(
            stored, replace(job, options=replace(job.options, dtype=dtype)), self.name
        )
        metadata |= {
            _TYPE: Value.of(Kind.STRING, "adapter"),
            _METHOD: Value.of(Kind.STRING, "lora"),
            _ALPHA: Value.of(Kind.F32, alpha),
        }
        leave_files(content, job.notes)
        alone = job.output_name.lower().endswith(SUFFIX)
        name = job.output_name if alone else f"adapter{SUFFIX}"
        gguf = Gguf(metadata, tensors)
        return Draft([tensors], lambda: write_gguf(name, gguf), not alone, content=content)


def _require_unfolded(architecture: Architecture, base: Model) -> None:
    engine = engine_of(architecture, base)
    mends = [name for name, each in as_assumptions(engine.assumes).items() if not each.broken]
    if find_factors(engine.assumes, base, [*mends, *find_broken(base, engine.assumes)]):
        raise RefoldError(
            f"A {architecture.name} GGUF has the config's multipliers in its weights, and refold "
            "does not scale an adapter to match. Merge the PEFT adapter with --lora instead."
        )


def _updates(stored: Tensors, alpha: float, where: str) -> tuple[dict[Target, Update], list[str]]:
    """Return the updates, and the names of the whole norms that some extracted adapters carry."""
    norms = [name for name in stored if name.endswith("_norm.weight")]
    pairs: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in stored.items():
        if not name.endswith("_norm.weight"):
            weight, _, factor = name.rpartition(".")
            pairs[weight][factor] = tensor
    if odd := [weight for weight, pair in pairs.items() if pair.keys() != {_A, _B}]:
        raise RefoldError(f"{where}: {listed(odd, 3)} is not a pair of {_A} and {_B}.")
    if not pairs:
        raise RefoldError(f"{where}: the adapter is empty, it holds no LoRA factors.")
    updates: dict[Target, Update] = {}
    for weight, pair in pairs.items():
        a, b = pair[_A], pair[_B]
        if weight == _EMBEDDING:
            updates[weight] = checked_update(weight, ops.transpose(a), b, alpha).transposed()
        else:
            updates[weight] = checked_update(weight, a, b, alpha, 3 if len(a.shape) == 3 else 2)
    return updates, norms


def _require_loadable(adapter: Adapter, head: str) -> None:
    tied = head == "tied" or (head != "stored" and adapter.base.facts["tie_word_embeddings"])
    if tied and not {EMBED, HEAD}.isdisjoint(adapter.updates):
        raise RefoldError(
            "llama.cpp cannot run an update of a tied embedding or head. "
            "Merge the adapter with --lora instead."
        )


LAYOUT = GgufAdapter()
