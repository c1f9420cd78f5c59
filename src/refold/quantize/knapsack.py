"""Choosing one option for each item, so that the total cost is low and the total size fits."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

_LARGE_ITEMS = 2  # the embedding and the head, either of which may be a third of a small model


class Option(NamedTuple):
    size: int
    cost: float


def choose_options(items: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """Return the index of each item's option. The smallest options must fit in the budget.

    Spending each byte where it saves most is nearly optimal while items are small beside the
    budget. Each option of the largest items is therefore tried in turn as well.
    """
    best = _greedy(items, budget, {})
    by_size = sorted(range(len(items)), key=lambda item: -max(items[item]).size)
    pinned: dict[int, int] = {}
    for item in by_size[:_LARGE_ITEMS]:
        trials = (_greedy(items, budget, pinned | {item: i}) for i in range(len(items[item])))
        fitting = [trial for trial in trials if _total(items, trial).size <= budget]
        best = min([best, *fitting], key=lambda trial: _total(items, trial).cost)
        pinned[item] = best[item]
    return best


def _total(items: Sequence[Sequence[Option]], chosen: list[int]) -> Option:
    options = [item[index] for item, index in zip(items, chosen, strict=True)]
    return Option(sum(o.size for o in options), sum(o.cost for o in options))


def _greedy(items: Sequence[Sequence[Option]], budget: int, pinned: dict[int, int]) -> list[int]:
    chosen = [pinned.get(n, options.index(min(options))) for n, options in enumerate(items)]
    left = budget - _total(items, chosen).size
    steps: list[tuple[float, int, int]] = []  # the change of cost for each byte, item, option

    def offer_step(item: int) -> None:
        now = items[item][chosen[item]]
        better = [
            ((option.cost - now.cost) / (option.size - now.size), item, index)
            for index, option in enumerate(items[item])
            if 0 < option.size - now.size <= left and option.cost < now.cost
        ]
        if better:
            heapq.heappush(steps, min(better))

    for item in range(len(items)):
        if item not in pinned:
            offer_step(item)
    while steps:
        _, item, index = heapq.heappop(steps)
        growth = items[item][index].size - items[item][chosen[item]].size
        if growth <= left:
            chosen[item], left = index, left - growth
        offer_step(item)
    return chosen
