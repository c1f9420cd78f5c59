"""`mistral`: Mistral's own releases, params.json beside consolidated.safetensors."""

import re
from dataclasses import replace

from refold.containers.output import OutputFile
from refold.containers.shards import write_weight_file
from refold.layouts.common.layout import Draft
from refold.layouts.consolidated.meta import PARAMS, Consolidated
from refold.model.job import Job
from refold.model.model import Model
from refold.spellings.dialects.consolidated import MISTRAL
from refold.tensors.tensor import Tensors

# What mistral-inference takes for a tokenizer. It stops if it finds two.
_TOKENIZER = re.compile(r"(?P<tekken>[^/]*tekken[^/]*\.json)|[^/]*\.model(\.v(?P<version>\d+)\w*)?")


class Mistral(Consolidated):
    def write(self, content: Model, job: Job) -> Draft:
        found = filter(None, map(_TOKENIZER.fullmatch, content.files))
        by_age = sorted(
            found, key=lambda match: (bool(match["tekken"]), int(match["version"] or 0))
        )
        older = [match[0] for match in by_age[:-1]]
        for name in older:
            text = f"Left out, as mistral-inference wants one tokenizer and has {by_age[-1][0]}"
            job.notes.add("warning", text, name)
        files = {name: blob for name, blob in content.files.items() if name not in older}
        return super().write(replace(content, files=files), job)

    def weight_files(self, ranks: list[Tensors], job: Job) -> list[OutputFile]:
        return [write_weight_file("consolidated.safetensors", ranks[0])]


LAYOUT = Mistral(MISTRAL, config_file=PARAMS, flags=())
