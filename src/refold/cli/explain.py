"""`refold explain`."""

import os
from collections import Counter
from typing import Annotated, Any

import typer

from refold.basics.errors import RefoldError
from refold.basics.options import options_of, parse_options
from refold.catalog import family_named, wrappers_called
from refold.cli import flags
from refold.cli.terminal import print_json, show, show_table
from refold.model.model import Model
from refold.model.options import OF_THE_SOURCE, Options
from refold.pipeline.reading import detect, start_job
from refold.pipeline.registry import all_layouts, layouts_named

EXAMPLES = """\b
Examples:
  refold explain deepseek_v3
  refold explain model/ --layout gguf
"""
_Explanation = dict[str, Any]


@flags.with_flags(*options_of(Options, OF_THE_SOURCE))
def command(
    subject: Annotated[
        str, typer.Argument(metavar="FAMILY|SRC", help="A model_type, or a checkpoint.")
    ],
    layout: Annotated[
        str | None,
        typer.Option("--layout", metavar="NAME", help="Only this layout, with its config keys."),
    ] = None,
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Show a family's roles, how each layout stores them, and what each engine assumes."""
    from refold.pipeline.explanation import explain

    named = None if os.path.exists(subject) else _model_of_family(subject)
    model = named or _describe_source(subject, parse_options(Options, keywords))
    with_own_names = (each for each in all_layouts() if each.names == each.name)
    layouts = with_own_names if layout is None else layouts_named(layout)
    chosen = [each for each in layouts if each.kind == "model"]
    chosen.sort(key=lambda each: each.name != "hf")
    name = subject if named else (model.origin.config or {}).get("model_type")
    kinds = [kind for kind in wrappers_called(name) if kind.name == name]
    found = explain(model, kinds, chosen, sized=not named)
    if layout is not None and not found["layouts"]:
        raise RefoldError(f"The {layout} layout does not hold a {found['family']} model.")
    if as_json:
        print_json(found)
    else:
        _show(found, keys=layout is not None)
        for tower in found["towers"]:
            show()
            show(f"The tower of its {tower['section']}:")
            _show(tower, keys=layout is not None)


def _model_of_family(name: str) -> Model | None:
    inner = (kind.text for kind in wrappers_called(name) if kind.name == name)
    family = family_named(name) or family_named(next(inner, None))
    if family is None and name.replace("-", "_").isidentifier():
        raise RefoldError(
            f"{name}: is neither a path nor a family. A family is named by its model_type, "
            "such as llama or qwen3_moe."
        )
    return Model(family, {"model_type": family.name}) if family else None


def _describe_source(source: str, options: Options) -> Model:
    job = start_job(options, reads_values=False)
    found = detect(source, job)
    content = found.layout.describe(found.source, job)
    model: Model = content if isinstance(content, Model) else content.base
    if model.family is None:
        kind = model.config.get("model_type")
        raise RefoldError(f"refold has no family for {kind!r:.60}, so its tensors have no roles.")
    return model


def _show(found: _Explanation, *, keys: bool) -> None:
    releases = f": {', '.join(found['releases'])}" if found["releases"] else ""
    show(f"{found['family']} ({found['architecture']}){releases}")
    show("A role's axes are outputs | inputs. Tensor-parallel ranks divide those with a *.")
    titles = _titles(found["layouts"])
    for role, about in found["roles"].items():
        sizes = ", ".join(f"{axis} {size:,}" for axis, size in (about["sizes"] or {}).items())
        show()
        show(f"{role}: {about['axes']}" + (f" ({sizes})" if sizes else ""))
        places: dict[tuple[str, str], list[str]] = {}
        for title, each in zip(titles, found["layouts"], strict=True):
            for tensor in (tensor for tensor in each["tensors"] if role in tensor["roles"]):
                places.setdefault((tensor["name"], tensor["order"]), []).append(title)
        for (name, order), holders in places.items():
            show(f"  {name}{f' ({order})' if order else ''}: {', '.join(holders)}")
    for title, each in zip(titles, found["layouts"], strict=True):
        _show_engine(title, each, keys=keys)


def _titles(layouts: list[_Explanation]) -> list[str]:
    """Name each by its layout, and by its own name too where that layout has several."""
    counts = Counter(each["layout"] for each in layouts)
    return [
        f"{each['layout']} {each['name']}".strip() if counts[each["layout"]] > 1 else each["layout"]
        for each in layouts
    ]


def _show_engine(title: str, layout: _Explanation, *, keys: bool) -> None:
    show()
    called = f", as {layout['name']}" if layout["name"] not in title else ""
    show(f"In {title}{called}" + (f" ({layout['engine']})" if layout["engine"] else ""))
    for name, text in layout["assumes"].items():
        show(f"  {name}: {text}")
    if keys and layout["keys"]:
        show("  Config keys, with the fact that each states:")
        show_table(((k, fact or "(worked out)") for k, fact in layout["keys"].items()), "    ")
