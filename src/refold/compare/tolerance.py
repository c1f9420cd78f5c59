"""How far apart two copies of a tensor may be, going by the types that store them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import ml_dtypes

from refold.tensors.codec import BlockCodec, Codec, Scalar
from refold.tensors.scaled import Scaled
from refold.tensors.tensor import Tensor

_ARITHMETIC = 2.0**-21  # a few float32 operations, as in a decoder or a merge
# A sum can cancel, and the rounding of its terms is then large beside the result.
_CANCELLATION = 0.25
# Scales are often F16 and underflow, which moves a value by up to this much whatever its size.
_SCALE_UNDERFLOW = 1.25e-4
_COARSE = 0.24
_NEVER_CALIBRATED = 0.025  # types as fine as Q8_0 are plainly rounded
# The relative error up to which a trained matrix, or a row of it, is still known for its base's.
DRIFT = 0.4
UNRELATED = 2 * DRIFT  # beyond this a matrix is no fine-tune of the one that has its name


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Floats are judged value by value. Quantized types are also judged by their RMS error.

    With the defaults, nothing is tolerated.
    """

    relative: float = 0.0
    absolute: float = 0.0
    quantized: bool = False
    offset: float = 0.0  # the values may have been rounded with this added to them
    cancellation: float = 0.0  # the share of a row's RMS that counts towards each value's size
    calibrated: bool = False  # the quantizer may have given up values that matter little
    scales_span_rows: bool = False
    b_is_finer: bool = False  # magnitudes are taken from the side that lost less
    # How far the finer side may be from what the other was quantized from, as a share of its
    # peak. With None, the codes are not judged.
    source_noise: float | None = None
    must_round: bool = False  # whether codes that are not the nearest fail
    drift: float = 0.0  # how far calibration may have moved a row, as a share of its length

    @staticmethod
    def between(a: Tensor, b: Tensor, offset: float = 0.0) -> Tolerance:
        """Return the tolerance for two copies of an original that is not at hand."""
        plain = _explained_by((a, b), offset)
        finer = min(a.codec, b.codec, key=lambda codec: codec.error)
        trusted = finer.error <= _NEVER_CALIBRATED / 2 and a.codec != b.codec
        noise = finer.error if trusted and finer.quantized else 0.0
        return replace(
            plain,
            cancellation=_CANCELLATION,
            calibrated=plain.relative > _NEVER_CALIBRATED,
            b_is_finer=b.codec.error < a.codec.error,
            source_noise=noise if a.codec != b.codec else None,
            must_round=trusted,
        )

    @staticmethod
    def of_writing(
        source: Tensor, written: Tensor, offset: float = 0.0, *, weighted: bool = False
    ) -> Tolerance:
        """Return the tolerance for a tensor made from `source`, perhaps `weighted` by a matrix.

        Only the written type can have lost anything.
        """
        if written.codec.quantized:
            copied = source.codec == written.codec and source.planes() is not None
        else:
            copied = isinstance(source.codec, Scalar) and source.codec.exact_in(written.codec)
        if copied and not offset and not any(isinstance(t, Scaled) for t in (source, written)):
            return Tolerance()
        plain = _explained_by((written,), offset)
        # A codebook gives up single values even with no importance matrix.
        calibrated = written.codec.uses_importance and (weighted or written.codec.name[:2] == "IQ")
        return replace(plain, calibrated=calibrated, source_noise=0.0, must_round=True)

    def allowing_drift(self, drift: float, relative: float) -> Tolerance:
        """Return the tolerance for a calibrated tensor, whose codes need not be the nearest."""
        if not (self.quantized and drift):
            return self
        drift, relative = max(self.drift, drift), max(self.relative, relative)
        return replace(self, relative=relative, calibrated=True, source_noise=None, drift=drift)

    @property
    def of_a_peak(self) -> float:
        """The error of one quantized value, as a share of the largest that may share its scale."""
        if self.gives_up_blocks:
            return 16 * self.relative
        return 2.5 if self.calibrated else 3 * self.relative

    @property
    def gives_up_blocks(self) -> bool:
        """At three bits or fewer, one important value can cost all the others of its block."""
        return self.calibrated and self.relative > _COARSE

    @property
    def of_a_stretch(self) -> float:
        """The relative error of a row, or a stretch of one, when quantized. A lost one has 1."""
        return max(0.85 if self.gives_up_blocks else 0.6, 1.8 * self.relative)

    @property
    def of_a_sample(self) -> float:
        """The relative error up to which a few dozen values count as the same ones.

        Unrelated values are 1.4 apart.
        """
        return min(max(3 * self.relative, 0.01), 0.7)

    def rms(self, size: float, peaked_size: float) -> float:
        """Return the RMS error allowed in values of RMS `size`.

        A quantizer's step follows the largest value of a block, so outliers raise its error.
        `peaked_size` is the RMS that normally distributed rows with the same peaks would have.
        """
        if not self.quantized:
            return self.relative * (size * (1 + self.cancellation) + self.offset) + self.absolute
        usual = self.relative * (size + self.offset)
        raised = self.relative * min(peaked_size, 2.5 * size) + self.absolute / 6
        return max(usual, min(raised, 0.7 * size))


def _explained_by(tensors: tuple[Tensor, ...], offset: float) -> Tolerance:
    errors = [tensor.codec.error for tensor in tensors]
    quantized = [tensor for tensor in tensors if tensor.codec.quantized]
    if not any(errors):
        return Tolerance()
    independent = min(math.hypot(*errors), max(0.95, *errors))  # a lost tensor has an error of 1
    return Tolerance(
        relative=(independent if quantized else sum(errors)) + _ARITHMETIC,
        absolute=sum(underflow(tensor.codec) for tensor in tensors),
        quantized=bool(quantized),
        offset=offset,
        scales_span_rows=not all(map(_scales_lie_within_rows, quantized)),
    )


def underflow(codec: Codec) -> float:
    """Return the error that a type can make in a value however small."""
    if isinstance(codec, BlockCodec):
        return _SCALE_UNDERFLOW
    if isinstance(codec, Scalar) and codec.error:
        limits = ml_dtypes.finfo(codec.dtype)  # type: ignore[no-untyped-call]
        return float(limits.smallest_subnormal) / 2
    return 0.0


def _scales_lie_within_rows(tensor: Tensor) -> bool:
    codec = tensor.codec
    return (
        isinstance(codec, BlockCodec)
        and all(plane.block[0] == 1 for plane in codec.planes.values())
        and not tensor.column_major
    )
