"""Hyper-connections: several residual streams, which each sublayer reads and writes by weights."""

from refold.model.part import Part, roles
from refold.model.traits import Trait


def sinkhorn_connection(name: str, traits: Trait = Trait.FLOAT32) -> Part:
    """Return a connection that mixes the streams, by a matrix that Sinkhorn's method balances."""
    matrix = roles(traits, **{f"{name}_mix": "weight | stream hidden"})
    return Part(
        matrix | roles(**{f"{name}_base": "weight", f"{name}_scale": "kind"}),
        {
            "hidden": "hidden_size",
            "stream": "hc_mult",
            "weight": lambda facts: (2 + facts["hc_mult"]) * facts["hc_mult"],
            "kind": 3,  # reading, writing and mixing
        },
        ("hc_sinkhorn_iters", "hc_eps"),
    )


def independent_connection(name: str) -> Part:
    """Return a connection that only reads and writes the streams, and never mixes them."""
    return Part(
        roles(Trait.SENSITIVE, **{f"{name}_mix": "kind weight | stream hidden"})
        | roles(**{f"{name}_base": "kind weight", f"{name}_scale": "kind"}),
        {"hidden": "hidden_size", "stream": "hc_mult", "weight": "hc_mult", "kind": 2},
        ("hc_magnitude", "hc_eps"),
    )


# After the last layer, it joins the streams into one.
LAST_CONNECTION = Part(
    roles(Trait.SENSITIVE, hc_last_mix="weight | stream hidden")
    | roles(hc_last_base="weight", hc_last_scale="one"),
    {"hidden": "hidden_size", "stream": "hc_mult", "weight": "hc_mult", "one": 1},
)


def gated_connection(name: str, *, writes: bool = True) -> Part:
    """Return a connection that normalises the streams, and reads them through a low-rank gate."""
    gate = {f"{name}_down": "rank | stream hidden", f"{name}_up": "stream hidden | rank"}
    inject = {f"{name}_inject": "target | stream hidden"} if writes else {}
    return Part(
        roles(Trait.NORM, **{f"{name}_norm": "stream hidden"})
        | roles(Trait.SENSITIVE, **gate, **inject),
        {"hidden": "hidden_size", "stream": "hc_count", "target": "hc_count", "rank": "hc_lowrank"},
    )
