"""A multimodal model's two GGUFs, each as an output of its own."""

from collections import Counter
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import FILE_TYPE, all_typed
from refold.containers.gguf.reader import open_gguf
from refold.containers.gguf.writer import write_file
from refold.layouts.common.layout import Draft
from refold.layouts.gguf.mmproj import language_model, write_towers
from refold.layouts.gguf.mmproj_reading import with_towers_in
from refold.layouts.gguf.reading import to_model
from refold.model.job import Job
from refold.model.model import Model
from refold.model.options import Options
from refold.quantize.presets import file_type
from refold.storage.folder import Source

_TYPES = ("bf16", "f16", "f32", "q8_0")


def draft_towers(whole: Model, job: Job) -> Draft:
    """Return the mmproj file alone."""
    options = job.options
    if options.quant not in (None, *_TYPES) or options.precision or options.fit:
        raise RefoldError(
            f"{job.output_name}: is named as an mmproj file, which holds the towers alone. "
            f"Choose its type with --quant, from {', '.join(_TYPES)}."
        )
    kept, gguf = write_towers(whole, job, in_q8_0=options.quant == "q8_0")
    stated = all_typed({FILE_TYPE: file_type(options.quant or _find_main_type(gguf))})
    gguf = replace(gguf, metadata=gguf.metadata | stated)

    def read_back(source: Source, reading: Job) -> Model:
        return _towers_alone(with_towers_in(open_gguf(source), language_model(kept), reading))

    return Draft(
        [gguf.tensors],
        lambda: [write_file(job.output_name, gguf)],
        in_folder=False,
        content=_towers_alone(kept),
        read_back=read_back,
    )


def leave_towers_out(whole: Model, job: Job) -> tuple[Model, Draft]:
    """Return the language model, and a draft that lacks only its tensors and its files."""
    # The type does not depend on the preset, so every output of a set names the same file.
    usual = Options(dtype=job.options.dtype, quant="q8_0", set=job.options.set)
    kept, towers = write_towers(whole, replace(job, options=usual, notes=job.notes.blank()))

    def read_back(source: Source, reading: Job) -> Model:
        return language_model(with_towers_in(towers, to_model(open_gguf(source), reading), reading))

    text, kind = language_model(kept), _find_main_type(towers)
    return text, Draft([], list, False, content=text, towers_type=kind, read_back=read_back)


def _towers_alone(model: Model) -> Model:
    return replace(model, tensors={}, extras=model.towers, strays=(), merged={})


def _find_main_type(gguf: Gguf) -> str:
    """Return the type that holds the most weights. F32 counts only if it is the only one."""
    sizes = Counter[str]()
    for tensor in gguf.tensors.values():
        sizes[tensor.codec.name.lower()] += tensor.size
    return next(
        (name for name, _ in sizes.most_common() if name in _TYPES and name != "f32"), "f32"
    )
