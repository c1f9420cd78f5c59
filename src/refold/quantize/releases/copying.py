"""Resharding a release: its stored tensors go out as they came, if no weight has changed."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.containers.documents import json_file, read_json
from refold.containers.output import OutputFile, plain_file
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.options import Options
from refold.quantize.policy import TypePolicy
from refold.quantize.releases.linear_experts import split_like
from refold.quantize.releases.scheme import GPTQ_FILE
from refold.storage.blob import Blob
from refold.tensors.tensor import Tensors

_STEM = "model_file_base_name"  # by which AutoGPTQ finds the weights


def changes_types(options: Options) -> bool:
    """Return whether the options change any type.

    `--text-only` counts, since the scheme's settings name the modules as they were.
    """
    return bool(options.dtype or options.quant or options.precision or options.text_only)


@dataclass(frozen=True)
class Release:
    stored: Tensors
    unpacked: Tensors
    files: dict[str, Blob]  # the scheme's settings

    def copy(self, entries: Sequence[Entry], model: Model, job: Job) -> Tensors | None:
        """Return the stored tensors, or None if any weight must be decoded, and so all must."""
        if changes_types(job.options):
            return None
        if not job.options.experts:
            entries = split_like(self.unpacked, entries, model)
        changed = [entry for entry in entries if entry.tensor is not self.unpacked.get(entry.name)]
        for entry in changed:
            before = self.unpacked.get(entry.name)
            if before is None or before.codec.quantized:
                text = "The whole release was decoded, since tensors of it were changed or renamed"
                job.notes.add("warning", text, entry.name)
                return None
        policy = TypePolicy(model, job, "hf")
        return self.stored | {entry.name: policy.apply(entry) for entry in changed}

    def output_files(self, job: Job) -> list[OutputFile]:
        files = {name: plain_file(name, blob) for name, blob in self.files.items()}
        stem = "pytorch_model" if job.options.container == "torch" else "model"
        settings = read_json(self.files[GPTQ_FILE]) if GPTQ_FILE in files else {}
        if settings.get(_STEM) not in (None, stem):
            files[GPTQ_FILE] = json_file(GPTQ_FILE, settings | {_STEM: stem})
        return list(files.values())
