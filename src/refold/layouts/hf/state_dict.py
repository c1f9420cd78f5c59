"""`--container torch_dist`: a model as the `state_dict()` into which FSDP's ranks load it."""

from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.layouts.common import hf_forms
from refold.layouts.common.hf_model import HF
from refold.model.mapping.assembly import Entry, disassemble, require_roles_only, with_the_rest
from refold.model.model import Model
from refold.model.multimodal import INSIDE, INSIDE_AS_TEXT
from refold.model.options import Options
from refold.model.roles import BIAS, HEAD, Key
from refold.spellings.hf import expert_forms, in_hf, loaded_table
from refold.tensors.notes import Notes

_NAMES = "state_dict"
_HEAD_BIAS, _ITS_COPY = HEAD._replace(part=BIAS), Key("head_bias_copy")


def choose_form(model: Model, options: Options) -> str | None:
    """Return the form of the experts. transformers 5 fuses them as it loads them."""
    if options.quant:
        raise RefoldError("--container torch_dist holds floats, for training. Leave out --quant.")
    return options.experts or ("fused" if model.family and expert_forms(model.family) else None)


def list_entries(model: Model, form: str | None, notes: Notes) -> list[Entry]:
    """Return the tensors under the names that the loaded model has, a tied head among them."""
    family, copying = model.family, model.origin.layout == HF
    if (model.wrapper and model.wrapper.layout != HF) or not (copying or family):
        require_roles_only(model, HF)
    if family is None:
        text = "refold does not know this architecture, so its tensors keep their stored names. "
        notes.add(
            "warning", text + "torch's loader will say if the model has others, or a tied head."
        )
        return with_the_rest([], model, copying)
    family.spelling(HF)  # refuses a family that transformers lacks
    is_moved = model.wrapper and model.wrapper.prefixes[-1:] not in (INSIDE, INSIDE_AS_TEXT)
    if is_moved or in_hf(family).state_dict == "other":
        notes.refuse(
            _NAMES,
            "transformers rearranges this model's tensors as it loads them, in a way that refold "
            "does not know, so torch's loader would not find them. Start from safetensors"
            f"{', or give --text-only' * bool(is_moved)}.",
        )
    [entries] = disassemble(model.with_head(), loaded_table(family, form), HF)
    return with_the_rest([*entries, *hf_forms.list_numbers(model, copying)], model, copying)


def with_bias_copy(model: Model) -> Model:
    """Return a masked language model with its head's bias twice, as its state dict has it."""
    if _HEAD_BIAS not in model.tensors or not model.geometry.get(_ITS_COPY):
        return model
    return replace(model, tensors={_ITS_COPY: model.tensors[_HEAD_BIAS]} | model.tensors)
