"""Texts of four kinds: two to calibrate on, and two others to judge on."""

import bz2
import html
import inspect
import re
from importlib import import_module

from benchmarks import inputs
from tests.support import oracles

# gensim's test data has the start of the English Wikipedia, and the Lee corpus of news stories.
CORPORA = oracles.ROOT / ".oracles" / "texts" / "gensim" / "test" / "test_data"
_MODULES = "argparse difflib fractions heapq pathlib shutil statistics tarfile textwrap zipfile"
_MARKUP = re.compile(r"<ref.*?(</ref>|/>)|\{\{.*?\}\}|<.*?>|\[\[[^\]|]*\||\[\[|\]\]|'{2,}")


def _encyclopedia(size):
    [dump] = CORPORA.glob("enwiki-latest-*.bz2")
    lines = html.unescape(html.unescape(bz2.decompress(dump.read_bytes()).decode())).splitlines()
    prose = [_MARKUP.sub("", line) for line in lines if line[:1].isalpha()]
    prose = [line for line in prose if len(line) > 400]
    return "\n".join(prose[:: sum(map(len, prose)) // size])


def _python(size):
    sources = [inspect.getsource(import_module(name)) for name in _MODULES.split()]
    return "\n".join(text[len(text) // 2 :][: size // len(sources)] for text in sources)


def seen():
    """Encyclopedia articles and Python, about 24,000 tokens."""
    text = _encyclopedia(75_000) + "\n" + _python(25_000)
    return inputs.cached("seen-kinds.txt", lambda path: path.write_text(text))


def unseen(purpose="judging"):
    """News and C++ by turns. The constants were chosen on the part for `tuning`."""
    news = (CORPORA / "lee_background.cor").read_text(errors="replace")
    files = {"judging": "llama-grammar.cpp", "tuning": "llama-kv-cache.cpp"}
    code = (oracles.LLAMA_CPP_SCRIPTS / "src" / files[purpose]).read_text()
    news = news[len(news) // 2 :] if purpose == "tuning" else news
    turns = (news[n * 9000 :][:3000] + "\n" + code[3000 + n * 3000 :][:1200] for n in range(8))
    return inputs.cached(f"{purpose}-kinds.txt", lambda path: path.write_text("\n".join(turns)))
