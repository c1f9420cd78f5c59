"""`--set` under a GGUF's own keys."""

from fnmatch import fnmatchcase

from refold.containers.gguf.keys import ARCHITECTURE, typed
from refold.containers.gguf.values import Metadata, scalar
from refold.job import Job
from refold.layouts.gguf.architectures import ARCHITECTURES

SETTINGS = ("general.*", "tokenizer.*", *dict.fromkeys(f"{a.name}.*" for a in ARCHITECTURES))


def with_settings(metadata: Metadata, job: Job) -> Metadata:
    """`--set` under a GGUF's own keys. `null` removes one."""
    own = f"{scalar(metadata, ARCHITECTURE)}."
    result = dict(metadata)
    for key, plain in job.options.set.items():
        if key in metadata or key.startswith(own) or any(fnmatchcase(key, g) for g in SETTINGS):
            if plain is None:
                result.pop(key, None)
            else:
                result[key] = typed(key, plain, metadata.get(key))
    return result
