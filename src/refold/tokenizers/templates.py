"""Whether a text can be a chat template. It is parsed, and never run."""

import re
from typing import ClassVar

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

_BUILT_IN = re.compile(r"[a-z0-9-]+")  # llama.cpp takes `chatml` for the name of a format it knows


class _Generation(Extension):
    """transformers' tag around what the assistant says."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def explain_bad_template(text: str, *, in_gguf: bool) -> str | None:
    """Return what keeps this text from being a template, as the end of a sentence."""
    if "{{" not in text and "{%" not in text:
        named = in_gguf and _BUILT_IN.fullmatch(text)
        return None if named else f"is only the text {text!r:.80}, which shows no message"
    try:
        jinja2.Environment(extensions=[_Generation, loopcontrols]).parse(text)
    except jinja2.TemplateSyntaxError as error:
        return f"does not parse, at line {error.lineno}: {str(error.message).rstrip('.'):.300}"
    except (RecursionError, ValueError):
        return "is nested too deeply, or has too long a number, to parse"
    return None
