"""Whatever the shape, the layouts and the types, two copies of one model pass."""

import struct

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import refold
from refold.pipeline.registry import all_layouts
from tests.compare import faults
from tests.support import llama_cpp, oracles

WRITABLE = [each for each in all_layouts() if each.kind == "model" and each.writable]
FAMILIES = ["gemma", "gemma2", "gemma3_text", "cohere", "phi", "phi3", "qwen2", "qwen3"]
FAMILIES += ["mistral", "mixtral", "qwen3_moe", "gpt_oss"]


def converted(source, output, **options):
    """None if the layout refuses this model. A failed verification is not a refusal."""
    try:
        refold.convert(source, output, dry_run=True, **options)
    except refold.RefoldError:
        return None
    assert refold.convert(source, output, verify=True, **options).verified
    return output


def assert_no_alarm(a, b):
    report = refold.diff(a, b)
    assert (report.mismatches, report.config, report.only_in_a, report.only_in_b) == ([],) * 4
    assert report.passed and report.tensors


@st.composite
def llamas(draw):
    groups, heads = draw(st.sampled_from([(2, 2), (2, 4), (4, 4), (2, 6), (1, 4), (8, 8)]))
    return faults.random_llama(
        dtype=draw(st.sampled_from([faults.BF16, np.float16, np.float32])),
        seed=draw(st.integers(0, 99)),
        size=draw(st.sampled_from([0.001, 0.02, 3.0])),
        tails=draw(st.sampled_from([None, 4])),
        hidden_size=heads * draw(st.sampled_from([16, 32, 64])),
        intermediate_size=draw(st.sampled_from([96, 160, 256, 512])),
        num_hidden_layers=draw(st.integers(1, 2)),
        num_attention_heads=heads,
        num_key_value_heads=groups,
        vocab_size=draw(st.sampled_from([64, 77, 130])),
        tie_word_embeddings=draw(st.booleans()),
        rope_theta=10000.0,
    )


@st.composite
def targets(draw):
    layout = draw(st.sampled_from(WRITABLE))
    options = {"to": layout.name, "dtype": draw(st.sampled_from([None, "bf16", "f16", "f32"]))}
    if layout.quants and draw(st.booleans()):
        options = {"to": layout.name, "quant": draw(st.sampled_from(list(layout.quants)))}
    return options | ({"tp": draw(st.integers(1, 2))} if "tp" in layout.flags else {})


@settings(max_examples=40)
@given(llama=llamas(), choices=st.lists(targets(), min_size=6, max_size=6))
def test_random_shapes_and_layout_pairs(tmp_path_factory, llama, choices):
    folder = tmp_path_factory.mktemp("pair")
    source = faults.save(folder / "source", *llama)
    outputs = (converted(source, folder / str(n), **options) for n, options in enumerate(choices))
    accepted = filter(None, outputs)
    a, b = next(accepted, None), next(accepted, None)
    if not b:
        reject()
    assert_no_alarm(a, b)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_of_each_family(tiny, family, tmp_path):
    """Each is compared with the one before, so that no side is always `hf`."""
    source = previous = tiny(family)
    for layout in WRITABLE:
        for number, options in enumerate([{"dtype": "f16"}, {"quant": "mxfp4"}, {"tp": 2}]):
            output = converted(
                source, tmp_path / f"{layout.name}{number}", to=layout.name, **options
            )
            if output:
                assert_no_alarm(previous, output)
                previous = output
    assert previous != source


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q8_0", "MXFP4"])
def test_blocks_with_outliers_from_another_quantizer(kind, tmp_path):
    gguf = oracles.module("gguf")
    random, block_type = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    spiky = random.normal(0, 0.02, (64, 256))
    spiky[:, ::32] *= 12
    uneven = random.normal(size=(64, 256)) * np.logspace(-9, 0, 64)[:, None]
    tensors = {"spiky": spiky, "uneven": uneven, "ternary": random.integers(-1, 2, (64, 256))}
    tensors = {key: values.astype(np.float32) for key, values in tensors.items()}
    writer = gguf.GGUFWriter(tmp_path / "q.gguf", "unknown")
    for key, values in tensors.items():
        writer.add_tensor(key, gguf.quantize(values, block_type), raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_no_alarm(faults.save(tmp_path / "floats", tensors), tmp_path / "q.gguf")


@pytest.mark.parametrize("preset", ["q4_k_m", "iq3_xxs"])
def test_an_importance_matrix_may_sacrifice_values(preset, tmp_path):
    """Real activations have a few channels that outweigh all the others."""
    tensors, config = faults.random_llama(num_hidden_layers=1, tails=4)
    source, plain = faults.save(tmp_path / "hf", tensors, config), tmp_path / "plain.gguf"
    refold.convert(source, plain)
    matrices = {n: s[1] for n, (_, s, _) in llama_cpp.tensors(plain).items() if len(s) == 2}
    random, data = np.random.default_rng(0), struct.pack("<i", len(matrices))
    for name, columns in matrices.items():
        importance = random.lognormal(0, 1.5, columns).astype("<f4")
        importance[::100] *= 1e5
        data += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, columns)
        data += importance.tobytes()
    (imatrix := tmp_path / "imatrix.dat").write_bytes(data)
    quantized = llama_cpp.quantize(plain, tmp_path / "q.gguf", preset, "--imatrix", imatrix)
    assert_no_alarm(source, quantized)
    tensors[faults.name(0, "down")][100] = 0
    report = refold.diff(faults.save(tmp_path / "bad", tensors, config), quantized)
    assert faults.kinds(report) == {faults.name(0, "down"): "values"}
