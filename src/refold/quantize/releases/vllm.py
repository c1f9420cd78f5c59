"""What vLLM needs of a quantized release, since it joins some projections into one matrix."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from refold.basics.errors import RefoldError, listed
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.roles import Key
from refold.quantize.releases.linear_experts import experts_module
from refold.tensors.notes import Notes

# The roles of which vLLM makes one matrix, in the order of its rows.
_JOINED_ROLES = (
    ("q", "k", "v"),
    ("gate", "up"),
    ("shared_gate", "shared_up"),
    ("expert_gate", "expert_up"),
    ("q_down", "kv_down", "kv"),
    ("lin_q", "lin_k", "lin_v", "lin_gate"),
    ("ssm_gate", "ssm_x", "ssm_b", "ssm_c", "ssm_dt"),
    ("conv_in_gate", "conv_out_gate", "conv_in"),
)
# The same for tensors without roles, by the names of their modules.
_JOINED_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc11", "fc12"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
)
_PLACES = {
    part: (parts, place)
    for parts in (*_JOINED_ROLES, *_JOINED_NAMES)
    for place, part in enumerate(parts)
}
_MAMBA_1 = "ssm_dt_up"  # only its layers have this role


@dataclass(frozen=True)
class Join:
    """One matrix of vLLM's."""

    names: list[str]  # of the stored weights that it is made of
    rows: list[int]  # of each part. A stored weight may hold several


def find_joins(entries: Iterable[Entry], model: Model) -> list[Join]:
    """Return each matrix that vLLM makes of several parts. Stacked experts are left out."""
    found: dict[object, list[tuple[int, str, int]]] = defaultdict(list)
    for entry in entries:
        if len(entry.tensor.shape) == 2:
            for owner, part, rows in _parts(entry, model):
                parts, place = _PLACES[part]
                found[owner, parts].append((place, entry.name, rows))
    return [
        Join(list(dict.fromkeys(name for _, name, _ in parts)), [rows for *_, rows in parts])
        for parts in map(sorted, found.values())
        if len(parts) > 1
    ]


def _parts(entry: Entry, model: Model) -> Iterator[tuple[object, str, int]]:
    """Yield the owner, the role or name, and the rows of each part that vLLM joins to another."""
    owner, _, module = entry.name.removesuffix(".weight").rpartition(".")
    if not entry.keys and module in _PLACES:
        yield owner, module, entry.tensor.rows
    keys = [key for key in entry.keys if key.role in _PLACES]
    for key in keys:
        rows = model.geometry.shape(key)[0] if keys[1:] else entry.tensor.rows
        yield (key.layer, key.expert), key.role, rows


def group_experts(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the weights of split experts by their layer's module, which has one type in vLLM."""
    groups = defaultdict(list)
    for name in names:
        if module := experts_module(name):
            groups[module].append(name)
    return groups


def require_one_type(
    joins: Iterable[Join], names: Iterable[str], quantized: Collection[str], notes: Notes
) -> None:
    """Refuse to quantize only a part of a joined matrix, or of a layer's experts."""
    for join in joins:
        spared = [name for name in join.names if name not in quantized]
        if 0 < len(spared) < len(join.names):
            raise RefoldError(
                f"{listed(spared)} would be left in floats, but not "
                f"{listed(name for name in join.names if name in quantized)}. vLLM joins them into "
                "one matrix, and would not load that. Leave out all of them, or none."
            )
    for module, weights in group_experts(names).items():
        if len({name in quantized for name in weights}) > 1:
            text = (
                "vLLM and transformers give all the experts of a layer one type, and here some "
                "would stay in floats. Leave out all of a layer's experts, or none"
            )
            notes.refuse("mixed_experts", text, module)


def find_float_only(projections: Mapping[str, Entry], model: Model) -> set[str]:
    """Return the projections of Mamba 1's mixers, which vLLM always builds in floats."""
    return {
        name
        for name, entry in projections.items()
        if entry.keys
        and entry.keys[0].role.startswith("ssm_")
        and model.geometry.get(Key(_MAMBA_1, entry.keys[0].layer))
    }
