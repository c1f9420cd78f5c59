"""`gguf`: one file, or a numbered set, that holds weights, config and tokenizer."""

from dataclasses import replace

from refold.containers.gguf.file import SUFFIX
from refold.containers.gguf.keys import ARCHITECTURE, TYPE
from refold.containers.gguf.reader import find_gguf, open_gguf
from refold.containers.gguf.values import scalar
from refold.containers.gguf.writer import write_gguf
from refold.containers.output import OutputFile
from refold.containers.shards import WEIGHT_SUFFIXES
from refold.job import Job
from refold.layouts.common.layout import Checkpoint, Draft, Layout
from refold.layouts.gguf.architectures import architecture_for
from refold.layouts.gguf.metadata import SETTINGS
from refold.layouts.gguf.reading import to_model
from refold.layouts.gguf.writing import weights_and_config, with_tokenizer
from refold.model.family import Family
from refold.model.model import Model
from refold.quantize import presets
from refold.storage.folder import Source


class GgufLayout(Layout[Model]):
    name = "gguf"
    summary = "llama.cpp's file: weights, config and tokenizer together"
    flags = ("max_shard_size",)
    quants = presets.QUANTS
    refused_quants = presets.REFUSED_QUANTS
    settings = SETTINGS

    def holds(self, family: Family) -> bool:
        return architecture_for(family) is not None

    def detect(self, source: Source) -> str | None:
        # A GGUF often lies beside the weights that it was made from.
        beside = not source.file and any(n.endswith(WEIGHT_SUFFIXES) for n in source.folder.names())
        if beside or not find_gguf(source):
            return None
        metadata = source.once(open_gguf).metadata
        if scalar(metadata, TYPE) == "adapter":
            return None
        return f"it is a GGUF with the architecture {scalar(metadata, ARCHITECTURE)!r:.60}"

    def open(self, source: Source, job: Job) -> Checkpoint:
        gguf = source.once(open_gguf)
        return Checkpoint(source, [gguf.tensors], details=gguf)

    def read(self, checkpoint: Checkpoint, job: Job) -> Model:
        return to_model(checkpoint.details, job)

    def describe(self, source: Source, job: Job) -> Model:
        """Part of the config is a few hundred bytes of rope tensors."""
        return super().describe(source, replace(job, reads_values=True))

    def write(self, content: Model, job: Job) -> Draft:
        gguf = weights_and_config(content, job)
        names_file = job.output_name.lower().endswith(SUFFIX)

        def files() -> list[OutputFile]:
            name = job.output_name if names_file else f"model{SUFFIX}"
            return write_gguf(name, with_tokenizer(gguf, content, job), job.options.max_shard_size)

        return Draft([gguf.tensors], files, in_folder=not names_file)


LAYOUT = GgufLayout()
