"""AutoRound's releases of integers, which are packed as GPTQ's or as AWQ's."""

from dataclasses import replace

from refold.quantize.releases import gptq
from refold.quantize.releases.scheme import Reader, Scheme

_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto")  # a zero point is stored less one
_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
_FLOAT_BITS = (16, 32)


def reader(scheme: Scheme) -> Reader:
    scheme.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    for key in ("rotation_config", "hadamard_config"):  # they act at run time
        scheme.choice(key, (None, {}))
    # Early releases name the packing as their backend.
    key = "packing_format" if "packing_format" in scheme.settings else "backend"
    packing = scheme.choice(key, (*_AWQ, *_GPTQ, *_GPTQ_V2), "auto")
    extra = scheme.settings.get("extra_config")
    own = {
        module: settings
        for module, settings in (extra.items() if isinstance(extra, dict) else ())
        if isinstance(settings, dict) and settings.get("bits") not in _FLOAT_BITS
    }
    for settings in own.values():
        replace(scheme, settings=settings).choice(
            "data_type", ("int", "int_sym", "int_asym"), "int"
        )
    common = {key: scheme.settings.get(key) for key in ("bits", "group_size")} | {"dynamic": own}
    if packing in _AWQ:
        return gptq.awq_reader(replace(scheme, settings=common))
    form = "gptq" if packing in _GPTQ else "gptq_v2"
    return gptq.gptq_reader(replace(scheme, settings=common | {"format": form}))
