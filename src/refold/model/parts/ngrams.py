"""An embedding of hashed n-grams, which one layer adds to its residual streams."""

import math
from functools import cache
from itertools import count as count_from
from itertools import islice

from refold.model.config import Config
from refold.model.part import LAYER, Part, count, roles
from refold.model.traits import Trait

LAYERS = "ple_layer_ids"  # counted from 1
BASE, MULTIPLE = "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"
_MOST_HEADS = 256
_WORD = 2**64


def has_ngrams(facts: Config) -> bool:
    return facts[LAYER] + 1 in (facts[LAYERS] or ())


def heads(facts: Config) -> int:
    """Return the number of heads: several for each length of n-gram from 2 upwards."""
    name, total = "number of n-gram heads", (facts["ngram_size"] - 1) * facts["heads_per_ngram"]
    return count({name: total}, name, _MOST_HEADS)


def _ordinal(facts: Config) -> int:
    return sorted(set(facts[LAYERS])).index(facts[LAYER] + 1)


@cache
def _primes(least: int, how_many: int) -> tuple[int, ...]:
    candidates = count_from(max(least, 2))
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(islice(primes, how_many))


def head_sizes(facts: Config) -> list[int]:
    """Return the rows of each head in one layer: primes, which go on from layer to layer."""
    each = heads(facts)
    return list(_primes(count(facts, BASE), each * (_ordinal(facts) + 1))[-each:])


def head_offsets(facts: Config) -> list[int]:
    sizes = head_sizes(facts)
    return [sum(sizes[:head]) for head in range(len(sizes))]


def multipliers(facts: Config) -> list[int]:
    """Return the odd factors of the hash, one for each place. SplitMix64 draws them from a seed."""
    bound = max(1, (2**63 - 1) // facts["vocab_size"] // 2)
    state, found = facts["seed"] + 10007 * _ordinal(facts), []
    for place in range(facts["ngram_size"]):
        word = (state + 0x9E3779B97F4A7C15 * (place + 2)) % _WORD
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            word = (word ^ word >> shift) * factor % _WORD
        found.append(2 * (word % bound) + 1)
    return found


def boundary_token(facts: Config) -> int | None:
    """Return the token at which an n-gram starts afresh."""
    ends = facts.get("eos_token_id")
    return ends[0] if isinstance(ends, list) else ends


def _runs(facts: Config) -> int:
    """Return the number of runs of rows in the table, where the heads lie one after another."""
    return math.ceil(sum(head_sizes(facts)) / count(facts, MULTIPLE))


def _hash(facts: Config) -> Config:
    return {
        "ngram_head_sizes": head_sizes(facts),
        "ngram_multipliers": multipliers(facts),
        "ngram_boundary_token": boundary_token(facts),
    }


NGRAMS = Part(
    roles(Trait.LOOKUP, ngram_embed="run row | ngram_dim")
    | roles(ngram_key="stream hidden | width", ngram_value="hidden | width")
    | roles(
        Trait.NORM, **{f"ngram_{name}_norm": "stream hidden" for name in ("key", "query", "conv")}
    )
    | roles(Trait.SENSITIVE, ngram_conv="stream hidden | kernel"),
    {
        "hidden": "hidden_size",
        "stream": "hc_count",
        "run": _runs,
        "row": MULTIPLE,
        "width": "ple_embed_dim",
        "ngram_dim": lambda facts: facts["ple_embed_dim"] // heads(facts),
        "kernel": "ple_conv_kernel_size",
    },
    ("ngram_size", "heads_per_ngram"),
    derive=lambda facts: {"ple_embed_dim": facts["ple_embed_dim"] or facts["hidden_size"]},
    restate=_hash,
    restated=(BASE, "seed", "split_ngram_parts"),
)
