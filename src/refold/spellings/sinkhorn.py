"""The GGUF keys of the models that have Sinkhorn's hyper-connections and clamp their MLPs."""

from collections.abc import Callable

from refold.model.config import Facts
from refold.model.keys import ConfigKey, Keys, computed, float_key, int_key

SWIGLU_LIMIT = "swiglu_limit"
CONNECTION_KEYS: Keys = {
    "hyper_connection.count": int_key("hc_mult", required=True),
    "hyper_connection.sinkhorn_iterations": int_key("hc_sinkhorn_iters", required=True),
    "hyper_connection.epsilon": float_key("hc_eps"),
}


def clamp_keys(blocks: Callable[[Facts], int]) -> Keys:
    """Return the keys that repeat a config's one limit for each of the file's blocks."""

    def limits(facts: Facts) -> list[float]:
        return [float(facts[SWIGLU_LIMIT])] * int(blocks(facts))

    routed = ConfigKey(
        SWIGLU_LIMIT,
        list,
        required=True,
        encode=limits,
        decode=lambda each, _: {SWIGLU_LIMIT: each[0]},
    )
    return {"swiglu_clamp_exp": routed, "swiglu_clamp_shexp": computed(limits, list)}
