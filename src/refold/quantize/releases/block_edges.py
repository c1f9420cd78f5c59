"""Block FP8 on matrices whose sides 128 does not divide, which engines refuse or misread."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum

from refold.basics.errors import listed
from refold.model.mapping.assembly import Entry
from refold.model.traits import Trait
from refold.quantize.releases.vllm import Join, group_experts
from refold.tensors.codecs.fp8 import SIDE
from refold.tensors.notes import Notes

NAME = "short_blocks"
_MOST_SPARED = 0.1  # of the weights that would be quantized


class _Fault(Enum):
    FAILS = "cannot load"
    MISREADS = "would apply the wrong scales to"


Faults = dict[str, _Fault]  # by the name of the weight


def choose_spared(weights: Mapping[str, Entry], joins: Sequence[Join], notes: Notes) -> set[str]:
    """Return the weights to keep in floats so that no engine misreads the model, if they are few.

    Otherwise refuse, unless one engine runs the result and the other fails to load it.
    """
    joins = [join for join in joins if all(name in weights for name in join.names)]
    in_vllm, in_transformers = _find_in_vllm(weights, joins), _find_in_transformers(weights)
    misread = {name for name, fault in in_transformers.items() if fault is _Fault.MISREADS}
    spared = _with_their_sets({*in_vllm, *misread}, weights, joins)
    sizes = [sum(weights[name].tensor.size for name in names) for names in (spared, weights)]
    text = f"Kept {listed(sorted(spared), 2)} in floats, since they do not divide into blocks."
    if not (spared and sizes[0] <= _MOST_SPARED * sizes[1] and notes.mend(NAME, text)):
        spared = set()
    engines = {"vLLM": in_vllm, "transformers' decoder for the CPU": in_transformers}
    left = {engine: _worst(faults, spared) for engine, faults in engines.items()}
    kinds = [fault for faults in left.values() for fault in set(faults.values())]
    for engine, faults in left.items():
        for name, fault in faults.items():
            text = (
                f"Blocks of {SIDE} do not divide these, so {engine} {fault.value} them. "
                "--quant fp8-channel suits any shape"
            )
            if kinds == [_Fault.FAILS]:
                notes.caveat(NAME, text, name)
            else:
                notes.refuse(NAME, text, name)
    return spared


def _blocks(size: int) -> int:
    return -(-size // SIDE)


def _find_in_vllm(weights: Mapping[str, Entry], joins: Sequence[Join]) -> Faults:
    """Find what vLLM misreads.

    It starts each part of a joined matrix at a whole block, and experts must fill theirs.
    """
    faults: Faults = {}
    for join in joins:
        if any(rows % SIDE for rows in join.rows[:-1]):
            fits = sum(map(_blocks, join.rows)) == _blocks(sum(join.rows))
            faults |= dict.fromkeys(join.names, _Fault.MISREADS if fits else _Fault.FAILS)
    for name, entry in weights.items():
        is_down = entry.keys[0].role == "expert_down" if entry.keys else ".down_proj" in name
        if Trait.EXPERT in entry.traits and is_down and entry.tensor.cols % SIDE:
            faults[name] = _Fault.FAILS
    return faults


def _find_in_transformers(weights: Mapping[str, Entry]) -> Faults:
    """Find what transformers misreads.

    It divides a matrix evenly among its scales, and fails where it cannot.
    """
    faults: Faults = {}
    for name, entry in weights.items():
        if uneven := [size for size in entry.tensor.shape[-2:] if size > SIDE and size % SIDE]:
            fails = any(size % _blocks(size) for size in uneven)
            faults[name] = _Fault.FAILS if fails else _Fault.MISREADS
    return faults


def _with_their_sets(names: set[str], weights: Collection[str], joins: Sequence[Join]) -> set[str]:
    """Add the weights that must have the same type as these."""
    sets = [*(join.names for join in joins), *group_experts(weights).values()] if names else []
    return names.union(*(members for members in sets if not names.isdisjoint(members)))


def _worst(faults: Faults, spared: Collection[str]) -> Faults:
    """Return the faults that remain. An engine that fails to load a model misreads nothing."""
    left = {name: fault for name, fault in faults.items() if name not in spared}
    return {name: fault for name, fault in left.items() if fault is _Fault.FAILS} or left
