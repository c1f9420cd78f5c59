"""`--quant base`: each weight in the type that a release has it in, under that release's config."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.containers.output import OutputFile
from refold.containers.shards import find_weights, read_weights
from refold.model.config import Config, lookup
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait
from refold.quantize.releases import float_modules, linear_experts
from refold.quantize.releases.copying import Release
from refold.quantize.releases.fp8 import EXPONENT_TYPES, retype
from refold.quantize.releases.reading import OF_ACTIVATIONS, unpack_release
from refold.quantize.releases.scheme import scheme_files, settings_in
from refold.quantize.releases.writing import Writer
from refold.tensors import ops
from refold.tensors.codec import (
    F8_E4M3,
    F8_E8M0,
    F32,
    FLOATS,
    I8,
    I32,
    U8,
    WHOLE,
    BlockCodec,
    Codec,
    Scalar,
)
from refold.tensors.codecs import nvfp4
from refold.tensors.codecs.fp8 import BLOCK_FP8
from refold.tensors.codecs.nearest import (
    CODES,
    FP8,
    INT8,
    PACKED_INT4,
    PACKED_INT8,
    SCALES,
    Levels,
    SharedPeak,
    nearest,
)
from refold.tensors.codecs.scaled import Scaled
from refold.tensors.tensor import Tensor, Tensors

_LEVELS: dict[tuple[str, Codec], Levels] = {
    ("INT4", I32): PACKED_INT4,
    ("INT8", I32): PACKED_INT8,
    ("INT8", I8): INT8,
    (FP8.name, F8_E4M3): FP8,
    (BLOCK_FP8.name, F8_E4M3): FP8,
}
_OVERALL_SCALES = ("_global_scale", "_scale_2")  # the first divides, and the second multiplies
_LISTS_OF_FLOATS = ("ignore", "modules_to_not_convert", "ignored_layers")
_NORMS_COMPARED, _MOST_MOVED = 8, 0.25
_OTHER_TYPES = "Choose fp8, fp8-channel, int4, int8 or nvfp4 instead."


def _release(model: Model, own: Release | None, job: Job) -> tuple[Release, Config]:
    """Return the release to imitate and its `quantization_config`: `--base`, or else the source."""
    source, base = (job.base.source, job.base.described) if job.base else (None, None)
    if not (source and base and (settings_in(base.config) or scheme_files(source))):
        if own is None:
            raise RefoldError(
                "--quant base: neither --base nor the source is a quantized release in the hf "
                "layout. Give the release to imitate with --base."
            )
        return own, settings_in(model.config)
    if not source.once(find_weights):
        raise RefoldError(
            f"--quant base: {source.name} has no weights, and only their headers show which are "
            "quantized, and how. Give the release itself. Its hub name will do."
        )
    stored = source.once(read_weights).tensors
    weights = unpack_release(stored, base, source, Job(reads_values=False))
    return Release(stored, weights, scheme_files(source)), settings_in(base.config)


class LikeReleaseWriter(Writer):
    """`own` is the source's release, if it is one. Its weights that nothing changed are copied."""

    def __init__(self, entries: Sequence[Entry], model: Model, job: Job, own: Release | None):
        if job.precision:
            raise RefoldError("--quant base takes every type from the release. Omit --precision.")
        self.release, self.stated = _release(model, own, job)
        super().__init__(entries, model, job)
        if lookup(self.stated, "transform_config.config_groups"):
            raise RefoldError(f"{self.flag}: the release's weights were rotated. {_OTHER_TYPES}")
        self.is_compressed_tensors = self.stated.get("quant_method") == "compressed-tensors"
        self.peaks, self.modules = self.joined_peaks(), defaultdict[str, Tensors](dict)
        for name, tensor in self.release.stored.items():
            self.modules[name.rpartition(".")[0]][name] = tensor
        weights = self.release.unpacked
        self.changed = {
            n for n, entry in self.entries.items() if entry.tensor is not weights.get(n)
        }
        for names in (join.names for join in self.joins):
            if not self.changed.isdisjoint(names):  # they must go on sharing one scale
                self.changed.update(name for name in names if self._shares_a_scale(name))

    def arrange(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        yield from linear_experts.split_like(self.release.unpacked, entries, self.model)

    def choose(self, projections: dict[str, Entry]) -> dict[str, Entry]:
        return projections

    def _parts(self, name: str) -> Tensors:
        """Return the release's tensors of one weight, by what follows the weight's name."""
        held = self.modules[name.rpartition(".")[0]].items()
        return {part.removeprefix(name): t for part, t in held if part.startswith(name)}

    def _shares_a_scale(self, name: str) -> bool:
        return not self._parts(name).keys().isdisjoint(_OVERALL_SCALES)

    def quantize(self, entry: Entry) -> Tensors | None:
        name, theirs = entry.name, self.release.unpacked.get(entry.name)
        if theirs is None and name in self.chosen:
            raise RefoldError(
                f"{self.flag}: the release has no {name}, so it is of another model or names its "
                f"tensors in another way. {self._remedy(entry)}"
            )
        if theirs is None or not theirs.codec.quantized:
            return None
        if theirs.shape != entry.tensor.shape:
            raise RefoldError(
                f"{self.flag}: {name} is {list(entry.tensor.shape)}, but in the release it is "
                f"{list(theirs.shape)}. {_OTHER_TYPES}"
            )
        parts = {end: t for end, t in self._parts(name).items() if not end.endswith("bias")}
        if name in self.changed or not isinstance(theirs, Scaled) or len(parts) < 2:
            parts = self._encode(entry, theirs, parts)
        return {name + end: tensor for end, tensor in parts.items()}

    def _remedy(self, entry: Entry) -> str:
        asked = self.job.options.experts and Trait.EXPERT in entry.traits
        return "Leave out --experts." if asked else _OTHER_TYPES

    def _encode(self, entry: Entry, theirs: Tensor, parts: Tensors) -> Tensors:
        codes = "_packed" if "_packed" in parts else ""
        scales = "_scale" if "_scale" in parts else "_scale_inv"
        codec = None
        if isinstance(theirs, Scaled) and {codes, scales} <= parts.keys():
            codec = self._codec_like(entry.name, theirs, parts[codes], parts[scales])
        unknown = parts.keys() - {codes, scales, "_shape", *_OVERALL_SCALES}
        if codec is None or unknown:
            extra = f" with {listed(f'weight{end}' for end in sorted(unknown))}" if unknown else ""
            raise RefoldError(
                f"{self.flag}: the release has {entry.name} in a form of {theirs.codec.name}"
                f"{extra} that refold cannot write. {_OTHER_TYPES}"
            )
        planes = self.planes(entry, codec)
        made = {codes: planes[CODES], scales: planes[SCALES]}
        if isinstance(codec, nvfp4.Nvfp4):
            made |= {end: codec.overall_tensor() for end in _OVERALL_SCALES if end in parts}
        elif parts[scales].size == 1:
            made[scales] = ops.take(ops.matrix(planes[SCALES]), 0, range(1))
        if parts[scales].codec == U8:
            made[scales] = retype(made[scales], U8)
        return parts | {end: ops.reshape(tensor, parts[end].shape) for end, tensor in made.items()}

    def _codec_like(
        self, name: str, theirs: Scaled, codes: Tensor, scales: Tensor
    ) -> BlockCodec | None:
        (down, across), stored = theirs.scaling.block, scales.codec
        if theirs.codec == nvfp4.NVFP4 and stored == F8_E4M3:
            arithmetic = self.model.dtype if self.is_compressed_tensors else None
            return nvfp4.encoder(self.peaks[name], arithmetic, across)
        levels = _LEVELS.get((theirs.codec.name, codes.codec))
        if levels == FP8 and stored in EXPONENT_TYPES:
            return nearest(FP8, (down, across), F8_E8M0, arithmetic=F32, powers_of_two=True)
        if levels is None or not isinstance(stored, Scalar) or stored not in FLOATS:
            return None
        powers_of_two = self.stated.get("scale_fmt") == "ue8m0"
        plainly = stored == F32 and not (powers_of_two or self.is_compressed_tensors)
        if theirs.codec == BLOCK_FP8 and plainly:
            return BLOCK_FP8
        whole_matrix = theirs.codec != BLOCK_FP8 and down >= theirs.shape[-2]
        if whole_matrix and scales.size > 1:
            return None
        return nearest(
            levels,
            (down, WHOLE if down == 1 and across >= theirs.cols else across),
            stored,
            arithmetic=stored if self.is_compressed_tensors else F32,
            peak=SharedPeak(self.entries[name].tensor) if whole_matrix else None,
            powers_of_two=powers_of_two,
        )

    def write(self) -> tuple[Tensors, Config]:
        stored, settings = super().write()
        weights = {name.rpartition(".")[0] for name in self.entries}
        owners = weights | {module.rpartition(".")[0] for module in weights}
        kept = {}
        for name, tensor in self.release.stored.items():
            module, _, leaf = name.rpartition(".")
            if OF_ACTIVATIONS.fullmatch(leaf) and module in owners:
                kept[name] = tensor
                text = "Kept the release's activation scales, which were calibrated on its weights"
                self.job.notes.add("warning", text, name)
        if kept and self.job.reads_values and (norm := self._find_moved_norm()):
            text = (
                f"The release's activation scales do not fit this model, since its {norm} is far "
                f"from this one, as it is after smoothing. {_OTHER_TYPES}"
            )
            self.job.notes.refuse("activation_scales", text)
        return stored | kept, settings

    def _find_moved_norm(self) -> str | None:
        """Return one of the first norms, if it is further from the release's than tuning goes."""
        norms = (
            e
            for e in self.entries.values()
            if Trait.NORM in e.traits and e.name.endswith(".weight")
        )
        for entry in islice(norms, _NORMS_COMPARED):
            release = self.release.unpacked.get(entry.name)
            if release is not None and release.shape == entry.tensor.shape:
                ours, theirs = (tensor.array(F32.dtype) for tensor in (entry.tensor, release))
                # Some families add 1 to a norm's weights, which may then be near zero.
                size = max(np.linalg.norm(theirs), np.linalg.norm(theirs + 1) / 2)
                if np.linalg.norm(ours - theirs) > _MOST_MOVED * size:
                    return entry.name
        return None

    def settings(self, floats: Sequence[Entry], quantized: Collection[str]) -> Config:
        """Return the release's settings for these modules.

        A head that the fine-tune added is listed too.
        """
        key = next(
            (key for key in _LISTS_OF_FLOATS if isinstance(self.stated.get(key), list)), None
        )
        if key is None:
            return self.stated
        left_out = float_modules.list_modules(floats)
        own = (m for m in left_out if f"{m}.weight" in self.entries and not self.modules.get(m))
        return self.stated | {key: list(dict.fromkeys([*self.stated[key], *own]))}

    def files(self) -> list[OutputFile]:
        return self.release.output_files(self.job)
