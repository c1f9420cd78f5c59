import shutil

import gguf
import pytest

from tests.support import llama_cpp, oracles
from tests.tensors.codecs.ggml.blocks import NAMED_BY_GGUF_PY, valid_blocks


@pytest.fixture(scope="session")
def teacher(tiny, tmp_path_factory):
    """Two layers of 12 experts with rows of 256 and 512, and a tokenizer of bytes."""
    tokenizers, transformers = oracles.module("tokenizers"), oracles.module("transformers")
    made = tiny(
        "qwen3_moe", hidden_size=256, moe_intermediate_size=512, vocab_size=300, head_dim=128
    )
    folder = shutil.copytree(made, tmp_path_factory.mktemp("teacher") / "hf")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([(oracles.ROOT / "pyproject.toml").read_text()], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def teacher_gguf(teacher):
    return llama_cpp.convert(teacher, teacher.with_name("bf16.gguf"), pre="gpt-2")


@pytest.fixture(scope="session")
def every_type(teacher_gguf):
    """Written by gguf-py: the teacher, made deep enough for experts of each block type."""
    reader, path = gguf.GGUFReader(teacher_gguf), teacher_gguf.with_name("every-type.gguf")
    writer, layers = gguf.GGUFWriter(path, "qwen3moe"), len(NAMED_BY_GGUF_PY) // 3
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = layers if key.endswith(".block_count") else field.contents()
            writer.add_key_value(key, value, *field.types)
    types = list(NAMED_BY_GGUF_PY)
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        for layer in range(layers if tensor.name.startswith("blk.0.") else 0):
            data, kind = tensor.data, tensor.tensor_type
            if "_exps" in tensor.name:
                kind = gguf.GGMLQuantizationType[types.pop()]
                data = valid_blocks(kind.name, tensor.shape.tolist()[::-1])
            writer.add_tensor(tensor.name.replace("0", str(layer)), data, raw_dtype=kind)
    assert not types
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def precision(tmp_path):
    """`precision("{group: experts, type: q4_0}", ...)`: the file of a map with these rules."""

    def write(*rules):
        path = tmp_path / "map.yaml"
        path.write_text("version: 1\nrules:\n" + "".join(f"  - {rule}\n" for rule in rules))
        return path

    return write
