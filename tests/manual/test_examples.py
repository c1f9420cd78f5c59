"""Every `refold` command in an `sh` block of the manual, and every `python` block, is run.

Each page runs from top to bottom in a folder of its own. A block that starts with a comment naming
a file, such as `# acme.yaml`, is saved under that name.
"""

import re
import shlex
import shutil

import numpy
import pytest

import refold
from tests.layouts.gguf.home_made import save_bpe
from tests.layouts.gguf.sketches import activations, write_imatrix
from tests.support import cli, oracles, worker
from tests.support.gpt_oss import save_mxfp4
from tests.support.models import config_of, load, save, tensors

PAGES = [oracles.ROOT / "README.md", *sorted((oracles.ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words and words[0] in ("refold", "scripts/refold")]


@pytest.fixture(scope="module")
def inputs(tiny, tmp_path_factory):
    """What the manual's examples start from."""
    root, model = tmp_path_factory.mktemp("inputs"), tiny("llama", **WIDE, vocab_size=600)
    save_bpe(shutil.copytree(model, root / "model"))
    shutil.copytree(root / "model", root / oracles.SMOLLM)  # a folder wins over a name on the hub
    (root / "sample.txt").write_text(worker.prose(600), "utf-8")
    shutil.copytree(tiny("qwen3_moe", **WIDE, head_dim=32, moe_intermediate_size=256), root / "moe")
    save_mxfp4(root / "gpt-oss-20b")
    inner = {f"language_model.{name}": tensor for name, tensor in tensors(model).items()}
    save(root / "llava", inner, {"model_type": "llava", "text_config": config_of(model)})
    peft = oracles.module("peft")
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load(model), settings).save_pretrained(root / "adapter")
    refold.convert(root / "adapter", root / "tuned.nemo", base=root / "model")
    shapes = {name: tensor.shape for name, tensor in refold.open(model, to="gguf").items()}
    write_imatrix(root / "imatrix.gguf", activations(shapes))
    return root


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, inputs, tmp_path, monkeypatch):
    for entry in inputs.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("refold.engines.worker_process._starting", worker.in_a_thread)
    for language, text in BLOCK.findall(page.read_text()):
        if named := re.match(r"\{?# (\S+\.(?:yaml|jinja|txt))\s", text):
            (tmp_path / named[1]).write_text(text)
        elif language == "python":
            exec(compile(text, page.name, "exec"), {"numpy": numpy, "refold": refold})
        elif language == "sh":
            for arguments in commands(text):
                writes = arguments[0] in ("convert", "imatrix")
                if writes and (made := tmp_path / arguments[2]).is_symlink():
                    made.unlink()  # this page makes that input itself
                result = cli.run(*arguments)
                assert result.status == 0, (arguments, result.stdout, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    pages = (page.relative_to(oracles.ROOT).as_posix() for page in PAGES[1:])
    assert [page for page in pages if page not in readme] == []
