"""`--card`, as the hub's library and a Markdown parser read it, and the guide's whole journey."""

import os
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import refold
from refold.engines import worker_process
from refold.model.cards.chart import Point, draw_chart
from refold.model.cards.names import name_in_file_name
from tests.families import tiny
from tests.layouts.gguf.sketches import activations, write_imatrix
from tests.manual.test_examples import commands
from tests.support import cli, oracles, worker

SVG = "{http://www.w3.org/2000/svg}"
CARD = "---\nlicense: mit\nlibrary_name: transformers\ntags: [onnx, chat]\n---\nIt scores 99."


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "models--lab--Tiny-Chat" / "snapshots" / "0"
    tiny.save("llama", folder, num_hidden_layers=1)
    (folder / "README.md").write_text(CARD)
    return folder


def front_matter(path):
    return oracles.module("huggingface_hub").ModelCard.load(path).data.to_dict()


def read_table(path):
    """Return the rows under the heading, and the files that the card links to."""
    html = MarkdownIt().enable("table").render(path.read_text().split("\n---\n", 1)[1])
    rows = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in html.split("<tr>")[2:]]
    targets = re.findall(r'(?:href|src)="(?!https:)([^"]+)"', html)
    return rows, [path.parent / unquote(target) for target in targets]


def test_the_card_lists_a_set_and_grows_with_it(source, tmp_path):
    card, template = tmp_path / "README.md", tmp_path / "a (b) [c]-{quant}.gguf"
    refold.convert(source, template, quant="q8_0", card=card, dry_run=True)
    assert not os.listdir(tmp_path)
    refold.convert(source, template, quant="q8_0", card=card)
    report = refold.convert(source, template, quant="q8_0,q4_0", card=card)
    assert front_matter(card) == {
        "library_name": "gguf",
        "license": "mit",
        "tags": ["chat", "gguf"],
        "base_model": ["lab/Tiny-Chat"],
        "base_model_relation": "quantized",
    }
    rows, linked = read_table(card)
    assert [row[2] for row in rows] == [f"{o.bits_per_weight:.2f}" for o in report.outputs[::-1]]
    assert sorted([*linked, card]) == sorted(tmp_path.iterdir()) and "99" not in str(rows)


def test_measured_divergences_are_listed_and_drawn(source, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_process, "_starting", worker.in_a_thread)
    (text := tmp_path / "text.txt").write_text(worker.prose(3000), "utf-8")
    card, template = tmp_path / "up" / "README.md", tmp_path / "up" / "m-{quant}.gguf"
    options = {"calibrate": text, "tokens": 512, "card": card}
    first = refold.convert(source, template, quant="q8_0", **options)
    report = refold.convert(source, template, quant="q4_0,q8_0,bf16", **options)
    assert report.outputs[1].kept and report.outputs[1].kl == first.kl < report.outputs[0].kl
    rows, linked = read_table(card)
    assert [row[3] for row in rows] == [f"{report.outputs[0].kl:.3g}", f"{first.kl:.3g}", ""]
    small, large = ElementTree.parse(linked[-1]).iter(f"{SVG}circle")
    assert all(float(small.get(axis)) < float(large.get(axis)) for axis in ("cx", "cy"))


def test_every_point_of_a_chart_lies_inside_it_and_a_label_stays_text():
    for kls in ((0.01, 0.01), (1e-9, 30.0)):
        points = [Point("<b>&", 10**9, kl) for kl in kls]
        chart = ElementTree.fromstring(draw_chart(points))
        assert all(24 < float(dot.get("cy")) < 344 for dot in chart.iter(f"{SVG}circle"))
        assert len({text.get("y") for text in chart.iter(f"{SVG}text") if text.text == "<b>&"}) == 2


@pytest.mark.parametrize("kind", ["edited", "a link to the source's", "not Markdown", "a bucket"])
def test_a_card_replaces_nothing_of_a_users(source, tmp_path, kind):
    card = {"not Markdown": tmp_path / "m.gguf", "a bucket": "s3://b/README.md"}.get(kind)
    if kind == "edited":
        refold.convert(source, tmp_path / "old.gguf", card=(card := tmp_path / "README.md"))
        card.write_text(card.read_text().replace("# ", "# My "))
    elif not card:
        (card := tmp_path / "README.md").symlink_to(source / "README.md")
    with pytest.raises(refold.RefoldError, match=r"leaves it alone|Markdown|on this machine"):
        refold.convert(source, tmp_path / "m.gguf", card=card, force=True)
    assert not (tmp_path / "m.gguf").exists()


@pytest.mark.parametrize("quant", [None, "q4"])
def test_an_mlx_folder_is_tagged_as_one(source, tmp_path, quant):
    folder, options = tmp_path / "mlx", {"to": "mlx", "quant": quant, "force": True}
    for card in (None, folder / "README.md", folder / "README.md"):
        refold.convert(source, folder, card=card, **options)
        stated = front_matter(folder / "README.md")
        assert (stated["library_name"], stated["tags"]) == ("mlx", ["chat", "mlx"])
    refold.convert(folder, tmp_path / "back", dtype="bf16")
    assert front_matter(tmp_path / "back" / "README.md")["tags"] == ["chat"]


def test_a_name_is_a_file_name_without_its_type():
    names = ("tuned-Q4_K_M.gguf", "tuned.f16.gguf", "tuned", "tuned-4.5bpw-00001-of-00002.gguf")
    assert {name_in_file_name(name) for name in names} == {"tuned"}
    assert name_in_file_name("Qwen3.5-4B-Chat") == "Qwen3.5-4B-Chat"
    assert [name_in_file_name(name) for name in ("Q8_0.gguf", "model-Q8_0.gguf")] == ["", ""]


def test_inspect_gives_a_row_for_each_gguf_of_a_folder(source, tmp_path):
    refold.convert(source, tmp_path / "m-{quant}.gguf", quant="q8_0,q4_0", max_shard_size="400kB")
    write_imatrix(tmp_path / "imatrix.gguf", activations({"blk.0.attn_q.weight": (2, 32)}))
    rows = [line.split() for line in cli.run("inspect", tmp_path).stdout.splitlines()[1:]]
    assert [(row[0][:15], row[-2]) for row in rows] == [
        ("m-Q4_0-00001-of", "Q4_0"),
        ("m-Q8_0-00001-of", "Q8_0"),
    ]
    assert cli.run("inspect", tmp_path, "--check").status == 0
    os.truncate(max(tmp_path.iterdir()), 5000)
    result = cli.run("inspect", tmp_path, "--check", "--json")
    assert [bool(each["problems"]) for each in result.json["files"].values()] == [False, True]
    assert result.status == 1


@pytest.mark.slow
def test_the_journey_of_the_guide_with_real_weights(smollm, tmp_path, monkeypatch):
    page = (oracles.ROOT / "docs/guides/publishing.md").read_text()
    journey = page.split("\n## ")[1].replace("$ refold", "refold")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{oracles.LLAMA_CPP / 'bin'}")
    (tmp_path / "sample.txt").write_text(worker.prose(4000), "utf-8")
    for arguments in commands("\n".join(re.findall("^refold (?:.*\\\\\n)*.*", journey, re.M))):
        result = cli.run(*arguments)
        assert result.status == 0, (arguments, result.stdout, result.stderr)
    rows, linked = read_table(card := tmp_path / "upload" / "README.md")
    assert sorted([*linked, card]) == sorted(card.parent.iterdir()) and len(rows) == 3
    assert front_matter(card)["base_model"] == [oracles.SMOLLM]
