"""NeMo's LoRA modules, and how tensor parallelism divides them.

No rank repeats another. Each has some rows of B, and of A either some rows (so the LoRA rank itself
is divided) or, where the module's input is divided, some columns.
"""

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.layouts.nemo.archive import LEGACY, B, Shares
from refold.lora import fusing
from refold.model.adapter import Update
from refold.model.mapping.cuts import Cut
from refold.model.mapping.slots import Slot
from refold.model.model import Model
from refold.model.roles import WEIGHT
from refold.model.rows import Row, Table, as_row, interleaved, join, without
from refold.tensors.tensor import Tensor

_FC1 = "mlp.adapter_layer.lora_hto4h_adapter"
_BOTH: Table = {
    "self_attention.adapter_layer.lora_dense_attention_adapter": "o",
    "mlp.adapter_layer.lora_4htoh_adapter": "down",
}
FUSED_TABLE: Table = {
    "self_attention.adapter_layer.lora_kqv_adapter": join("q k v", per="group"),
    _FC1: join("gate up"),
    **_BOTH,
}
CANONICAL_TABLE: Table = {
    "self_attention.adapter_layer.lora_unfused_kqv_adapter.q_adapter": "q",
    "self_attention.adapter_layer.lora_unfused_kqv_adapter.k_adapter": "k",
    "self_attention.adapter_layer.lora_unfused_kqv_adapter.v_adapter": "v",
    "mlp.adapter_layer.lora_unfused_hto4h_adapter.gate_adapter": "gate",
    "mlp.adapter_layer.lora_unfused_hto4h_adapter.up_adapter": "up",
    **_BOTH,
}
_TARGET_MODULES = {
    **dict.fromkeys(("q", "k", "v"), "attention_qkv"),
    "o": "attention_dense",
    **dict.fromkeys(("gate", "up"), "mlp_fc1"),
    "down": "mlp_fc2",
}
_DIVIDED_INPUT = ("o", "down")
_SEPARATE_GATE = ("swiglu", "geglu", "reglu")  # a legacy model adapts only the gate of these
_AXES = {"group": "key/value heads", "ff": "feed-forward channels", "hidden": "hidden channels"}


def slots_by_place(
    table: Table, base: Model, config: Document, stack: str
) -> dict[tuple[int, str], Slot]:
    """Return the slots by layer and module."""
    rows: dict[str, Row | str] = dict(table)
    if not base.geometry.has("gate"):  # there is nothing to unfuse, so both variants are the same
        rows = {**without(rows, "gate up"), _FC1: "up"}
    elif _FC1 in rows and stack == LEGACY and config.get("activation") in _SEPARATE_GATE:
        rows[_FC1] = "gate"
    if config.get("rotary_interleaved"):
        if base.facts["partial_rotary_factor"] != 1 or config.get("rotary_percentage", 1) != 1:
            raise RefoldError("refold cannot reorder rotary pairs that cover only part of a head.")
        rows = {
            n: interleaved(r) if {"q", "k"} & {*as_row(r).roles} else r for n, r in rows.items()
        }
    named = {f"layers.{{layer}}.{module}{{|}}": row for module, row in rows.items()}
    found = (slot for slot in fusing.model_slots(named, base) if slot.part == WEIGHT)
    return {(slot.keys[0].layer or 0, slot.name.split(".", 2)[2]): slot for slot in found}


def target_module(slot: Slot) -> str:
    return _TARGET_MODULES[slot.row.roles[0]]


def is_gated(shares: Shares, config: Document, inner: int) -> bool:
    """Return whether the MLP has a gate, going by the shapes or else by the activation."""
    rows = {sum(b.rows for b in held[B]) for (_, module), held in shares.items() if module == _FC1}
    if 2 * inner in rows or any("gate_adapter" in module for _, module in shares):
        return True
    return str(config["activation"]).endswith("glu") if "activation" in config else not rows


def require_divisible(slot: Slot, ranks: int) -> None:
    axes = slot.axes[0]
    divided = [axes.outputs[0], *(axes.inputs[:1] if slot.row.roles[0] in _DIVIDED_INPUT else ())]
    for axis, size in divided:
        if size % ranks:
            raise RefoldError(
                f"{ranks} ranks cannot share {size} {_AXES[axis]} evenly. Choose another --tp."
            )


def _cuts(slot: Slot) -> tuple[Cut, Cut]:
    """Return the cuts of A and B. A rank holds its own gate rows and then its own up rows."""
    sections = (1,) if slot.row.per else (1,) * len(slot.keys)
    return Cut(int(slot.row.roles[0] in _DIVIDED_INPUT)), Cut(0, sections)


def join_factors(slot: Slot, a: list[Tensor], b: list[Tensor]) -> tuple[Tensor, Tensor]:
    of_a, of_b = _cuts(slot)
    return of_a.join(a, slot.name), of_b.join(b, slot.name)


def share(slot: Slot, update: Update, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    of_a, of_b = _cuts(slot)
    return of_a.share(update.a, rank, ranks), of_b.share(update.b, rank, ranks)
