"""ggml's storage types. Importing this loads neither LLVM nor the gguf package."""

from refold.tensors.codecs.ggml.storage import from_blocks, to_blocks
from refold.tensors.codecs.ggml.types import block_size, codec_named, codec_of, type_id

__all__ = ["block_size", "codec_named", "codec_of", "from_blocks", "to_blocks", "type_id"]
