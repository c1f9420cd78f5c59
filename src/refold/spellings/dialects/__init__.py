"""Dialects: spellings of one family that came with code of their own, each a layout's data."""

from refold.containers.documents import Document
from refold.spellings.dialects import consolidated, llama, openai, phi
from refold.spellings.dialects.dialect import Dialect

DIALECTS = {
    dialect.name: dialect
    for dialect in (
        *(consolidated.MISTRAL, consolidated.META, openai.OPENAI),
        *(llama.INTERNLM, llama.INTERNLM2, llama.YI, llama.BAICHUAN),
        *(phi.PHI_MSFT, phi.MIXFORMER),
    )
}
OF_LLAMA = tuple(name for name, each in DIALECTS.items() if each.family in ("llama", "mistral"))


def dialect_of(config: Document) -> Dialect | None:
    """Return the dialect whose config this is, if any."""
    return next((dialect for dialect in DIALECTS.values() if dialect.recognises(config)), None)
