"""The ids of a tokenizer's added tokens, without reading its vocabulary."""

from collections.abc import Mapping

from refold.storage.blob import Blob
from refold.tokenizers.from_files import refusing_damage
from refold.tokenizers.hf_settings import added_tokens, read_settings
from refold.tokenizers.tokenizer_json import TokenizerJson


def added_ids(files: Mapping[str, Blob]) -> dict[str, int]:
    with refusing_damage():
        outline = (
            TokenizerJson(files["tokenizer.json"]).outline if "tokenizer.json" in files else {}
        )
        tokens = added_tokens(files, outline, read_settings(files))
        return {token.text: int(token.number) for token in tokens}
