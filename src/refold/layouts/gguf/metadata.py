"""`--set` under a GGUF's own keys."""

from refold.containers.gguf.keys import make_value
from refold.containers.gguf.values import Metadata
from refold.model.job import is_among
from refold.model.options import Options
from refold.tokenizers.keys import HF_TEMPLATE, TEMPLATE

# Any dotted key but those of an HF config. To list the architectures would import every family.
SETTINGS = ("*.*", "!rope_*", "!*_config.*", "!id2label.*", "!label2id.*")


def with_settings(metadata: Metadata, options: Options) -> Metadata:
    """Apply `--set` under a GGUF's own keys. `null` removes one."""
    result = dict(metadata)
    for name, plain in options.set.items():
        key = TEMPLATE if name == HF_TEMPLATE else name
        if key in metadata or is_among(key, SETTINGS):
            if plain is None:
                result.pop(key, None)
            else:
                result[key] = make_value(key, plain, metadata.get(key))
    return result
