"""Which of MLX's types each tensor gets. Without a precision map, as `mlx_lm.convert` chooses."""

from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.layouts.mlx.names import GROUP_SIZE, MLX, RECIPES
from refold.model.config import TIED
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD
from refold.model.traits import Trait
from refold.quantize.importance import estimated_importance
from refold.quantize.policy import TypePolicy
from refold.spellings.mlx import EIGHT_BITS, is_module
from refold.tensors.codec import BF16, FLOATS, Codec, Scalar
from refold.tensors.codecs.mlx import types
from refold.tensors.codecs.mlx.types import AFFINE, Form
from refold.tensors.computed import Cast
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor

_EIGHT_BITS = Form(8, 64)
_FAVOURED = ("v_proj", "v_a_proj", "v_b_proj", "down_proj")  # by a recipe, in some layers


def candidates(entry: Entry) -> list[Codec]:
    """Return the types among which `--fit` chooses, the widest last."""
    if Trait.FLOAT32 in entry.traits or not (entry.keys and entry.name.endswith(".weight")):
        return []
    precision = types.precision_of(entry.tensor.codec) or BF16
    sizes = [size for size in reversed(types.GROUP_SIZES) if entry.tensor.cols % size == 0]
    return [types.encoder(Form(bits, size), precision) for bits in types.WIDTHS for size in sizes]


def _holds(codec: Codec) -> bool:
    return not codec.quantized or types.form_of(codec) is not None


class MlxPolicy(TypePolicy):
    """`precision` is the one float type in which mlx-lm will compute."""

    def __init__(self, model: Model, family: Family | None, precision: Scalar, job: Job) -> None:
        super().__init__(model, job, MLX, _holds)
        self.family, self.precision, self.searched = family, precision, False
        self.group_size = job.setting(GROUP_SIZE, types.USUAL_GROUP, types.GROUP_SIZES)

    def _keeps_eight_bits(self, role: str) -> bool:
        return bool(self.family and self.family.spelling("mlx").types.get(role) == EIGHT_BITS)

    def typed(self, entry: Entry) -> Tensor:
        ruled = self.job.precision.choose(entry) if self.job.precision else None
        if ruled is not None and not ruled.quantized:
            return self.store(entry, ruled)
        form = self._preset(entry) if ruled is None else self._form_by_rule(entry, ruled)
        if form is None:
            return self.store(entry, self._choose_float(entry))
        codec, tensor = types.encoder(form, self.precision), entry.tensor
        if tensor.codec.quantized and tensor.codec == codec and not self._is_packed(entry):
            tensor = Cast(tensor, self.precision, entry.name)  # another format's type of this name
        elif tensor.codec in FLOATS and tensor.codec != self.precision:
            tensor = Cast(tensor, self.precision, entry.name)
        return self.store(replace(entry, tensor=tensor), codec)

    def importance(self, entry: Entry) -> Tensor | None:
        """Return a tensor's importance. With a matrix, a tensor that it lacks is searched too."""
        found = super().importance(entry)
        self.searched = True
        if found is not None or not self.job.imatrix:
            return found
        is_head = entry.keys == ((EMBED if self._model.facts.get(TIED) else HEAD),)
        estimate = estimated_importance(self._model, entry.tensor.cols) if is_head else None
        in_layer = entry.keys[0].layer is not None
        weights = "equal weights" if estimate is None else "the weights of the last norm"
        text = f"Not in --imatrix, and so searched with {weights}"
        self.job.notes.add("warning" if in_layer else "info", text, entry.name)
        return estimate or InMemory(np.ones((1, entry.tensor.cols), np.float32))

    def _is_packed(self, entry: Entry) -> bool:
        tensor = entry.tensor
        held = types.form_of(tensor.codec) is not None and tensor.planes() is not None
        return held and (not entry.keys or self._is_module(entry))

    def _choose_float(self, entry: Entry) -> Codec:
        """Return the type of a tensor that is not to be encoded. It may stay packed."""
        codec, options = entry.tensor.codec, self.job.options
        if codec.quantized:
            kept = self._is_packed(entry) and not options.dtype
            return codec if kept else self.precision
        return self.precision if not self.widened.isdisjoint(entry.keys) else self.default(entry)

    def _is_module(self, entry: Entry) -> bool:
        """Return whether it is the weight of a module that mlx-lm can run quantized."""
        if not (entry.keys and entry.name.endswith(".weight")):
            return False
        role = entry.keys[0].role
        return self.family is not None and is_module(self.family, role)

    def _form_by_rule(self, entry: Entry, ruled: Codec) -> Form | None:
        if ruled is entry.tensor.codec and self._is_packed(entry):
            return types.form_of(ruled)
        form = types.form_named(ruled.name)
        if form is None or not self._is_module(entry):
            raise RefoldError(
                f"{entry.name}: the {MLX} layout cannot store this tensor as {ruled.name}. Its "
                "modules take q2 to q8, mxfp4, nvfp4, mxfp8 or floats. Change the precision map."
            )
        return replace(form, group_size=form.group_size or self.group_size)

    def _preset(self, entry: Entry) -> Form | None:
        quant = self.job.options.quant
        if not quant or not self._is_module(entry):
            return None
        usual = types.form_named(quant) or Form(self._bits_in_recipe(entry, quant), None)
        form = usual = replace(usual, group_size=usual.group_size or self.group_size)
        if quant not in RECIPES and self._keeps_eight_bits(entry.keys[0].role):
            form = _EIGHT_BITS
        if (own := types.form_of(entry.tensor.codec)) and self._stays(entry, own, form):
            return own
        if entry.tensor.cols % max(usual.group_size or 1, form.group_size or 1):
            text = "Left in floats, since their rows do not divide into groups"
            self.job.notes.add("warning", text, entry.name)
            return None
        return form

    def _stays(self, entry: Entry, own: Form, asked: Form) -> bool:
        """Return whether to keep its codes: it has these bits, or is an expert with fewer."""
        if not self._is_packed(entry) or asked.mode != AFFINE:
            return False
        if own.mode == AFFINE:
            return own.bits == asked.bits and GROUP_SIZE not in self.job.options.set
        return Trait.EXPERT in entry.traits and own.mode == "mxfp4" and own.bits <= asked.bits

    def _bits_in_recipe(self, entry: Entry, recipe: str) -> int:
        """Return a tensor's bits.

        The first and last eighth of the layers, and every third between, get more bits.
        """
        (low, high), layer, depth = RECIPES[recipe], entry.keys[0].layer or 0, self._model.layers
        favoured = not depth // 8 <= layer < 7 * depth // 8 or (layer - depth // 8) % 3 == 2
        more = "lm_head" in entry.name or (favoured and any(n in entry.name for n in _FAVOURED))
        return high if more else low
