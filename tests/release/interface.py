"""The public interface as a set of lines: flags, layouts, JSON fields and Python names."""

import dataclasses
import inspect
import re
from pathlib import Path

import refold
from tests.support.cli import run

_METHODS = ("save_precision",)  # those of the reports that the manual names


def offered(outputs):
    return {*_flags(), *_layouts(), *_json_fields(outputs), *_python_names()}


def promised():
    paths = Path(__file__).with_name("recorded").glob("*/interface.txt")
    return {line for path in paths for line in path.read_text().splitlines()}


def _flags():
    for command in ("", "convert", "diff", "inspect", "layouts"):
        text = run(*command.split(), "--help").stdout
        for flag, value in re.findall(r"^  (--[\w-]+)( \S)?", text, re.MULTILINE):
            yield " ".join(f"refold {command} {flag} {value and 'VALUE'}".split())


def _layouts():
    for kind, text in re.findall(r"Layouts of (\w+)\n(.*?)\n\n", run("layouts").stdout, re.DOTALL):
        for name, rest in re.findall(r"^  (\S+)(.*(?:\n   .*)*)", text, re.MULTILINE):
            summary, _, options = rest.partition("\n")
            flags, _, quants = options.partition("--quant")
            uses = ["is read", *re.findall(r"--[\w-]+", flags)]
            uses += [f"--quant {quant}" for quant in quants.split()]
            uses += [] if "read only" in summary else ["is written"]
            yield from (f"layout of {kind} {name} {use}" for use in uses)


def _json_fields(outputs):
    llama, lora, out = outputs.path("llama"), outputs.path("lora"), outputs.folder / "interface"
    merged, other_rope = (
        outputs.path(f"llama > hf {step}") for step in ("lora=@lora", "set=rope_theta=250000")
    )
    cast = ("--dtype", "f16", "--from", "hf", "--threads", 1, "--lora", lora, "--force")
    commands = (
        (0, "convert", llama, out, "--verify", *cast),
        (0, "convert", llama, out / "ranks", "--to", "meta", "--tp", 2, "--dry-run"),
        (2, "convert", llama, out),
        (0, "inspect", llama, "--tensors", "--check"),
        (0, "inspect", lora, "--base", llama),
        (1, "diff", llama, merged, "--exact", "--group", "mlp=*.mlp.*", "--from-a", "hf"),
        (1, "diff", llama, other_rope, "--from-b", "hf"),
        (0, "diff", llama, merged, "--bytes", "--only", "*norm*"),
    )
    thin, matrix, gguf = map(outputs.path, ("thin", "thin.dat", "carded > gguf"))
    planned = ("--dry-run", "--imatrix", matrix)
    commands += (
        (0, "convert", thin, out / "{quant}.gguf", "--quant", "q4_0,q8_0", *planned),
        (0, "convert", thin, out / "fit.gguf", "--fit", "5bpw", *planned),
        (0, "inspect", gguf, "--check"),
        (0, "inspect", outputs.path("llama > meta tp=2"), "--metadata"),
        (0, "diff", thin, outputs.path("thin > gguf quant=iq4_xs"), "--layers", "0"),
    )
    for status, command, *arguments in commands:
        result = run(command, *arguments, "--json")
        assert result.status == status, (command, arguments, result.stderr)
        yield from _fields(f"refold {command} --json ", result.json)


def _fields(path, value):
    if value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif isinstance(value, dict) and not path.endswith(".metadata"):  # those are the source's keys
        for key, item in value.items():
            yield from _fields(f"{path}.{'TENSOR' if '.' in key else key}", item)


def _python_names():
    for name in refold.__all__:
        item = getattr(refold, name)
        if inspect.isfunction(item):
            for place, each in enumerate(inspect.signature(item).parameters.values()):
                default = "" if each.default is each.empty else f"={each.default!r}"
                where = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
                yield f"refold.{name}({each.name}{default}){where}"
        elif dataclasses.is_dataclass(item):
            yield from (f"refold.{name}.{field.name}" for field in dataclasses.fields(item))
            yield from (f"refold.{name}.{each}" for each in _METHODS if hasattr(item, each))
        else:
            protocols = ("__array__", "__dlpack__", "__getitem__", "__iter__", "__len__")
            public = (each for each in dir(item) if each in protocols or each[0] != "_")
            yield from (f"refold.{name}.{each}" for each in public)
