"""The ids of a tokenizer's added tokens, without reading its vocabulary."""

from collections.abc import Collection, Mapping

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


def find_ids(files: Mapping[str, Blob], texts: Collection[str]) -> dict[str, int]:
    """Return the ids of those of these tokens that a tokenizer has, added or in its vocabulary."""
    ids = added_ids(files)
    if "tokenizer.json" in files and not ids.keys() >= set(texts):
        with refusing_damage():
            for batch in TokenizerJson(files["tokenizer.json"]).batches("vocab"):
                ids = {text: int(batch[text]) for text in texts if text in batch} | ids
    return {text: ids[text] for text in texts if text in ids}
