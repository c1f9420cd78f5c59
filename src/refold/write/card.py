"""`--card`: a model card for the outputs of a job, and its chart."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from refold.basics.errors import RefoldError
from refold.basics.sizes import format_size
from refold.containers.documents import read_whole
from refold.containers.gguf.file import MMPROJ
from refold.model.cards import markdown
from refold.model.cards.card import README
from refold.model.cards.chart import Point, draw_chart
from refold.model.model import Model
from refold.pipeline.cards import card_for_outputs
from refold.storage.locate import Location, local_path
from refold.write.destination import final_paths
from refold.write.marks import mark
from refold.write.output import Output
from refold.write.report import ConvertReport

_LARGEST = 2**22  # bytes; a larger file is no card of refold's
_ABOUT_KL = (
    "The KL divergence is that from the unquantized model, and lower is better. It was measured in "
    "transformers, on a part of the calibration text that was held back. *Same top token* is the "
    "share of those positions at which both models find the same token likeliest."
)


def require_place_for_card(location: Location, outputs: Sequence[Output]) -> None:
    """Refuse before any work. Only a card that refold wrote, and nobody edited, is replaced."""
    where = f"--card {os.fspath(location)}"
    if "://" in os.fspath(location).removeprefix("file://"):
        raise RefoldError(f"{where}: must be a path on this machine.")
    if not all(isinstance(output.translation.content, Model) for output in outputs):
        raise RefoldError(f"{where}: describes models. To merge an adapter, give it to --lora.")
    card = _resolve(location)
    if card.suffix.lower() != ".md" or any(card == each.destination.path for each in outputs):
        raise RefoldError(f"{where}: name a Markdown file, such as {README}.")
    parent = next(folder for folder in card.parents if os.path.exists(folder))
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise RefoldError(f"{where}: {parent} is not a folder that can be written.")
    if not _find_holder(card, outputs):  # or else it goes with the folder that it lies in
        _require_replaceable(card)
        if any(output.calibrated for output in outputs):
            _require_replaceable(_chart_path(card))


def write_card(
    location: Location, outputs: Sequence[Output], reports: Sequence[ConvertReport]
) -> None:
    card, last = _resolve(location), outputs[-1].translation
    assert isinstance(last.content, Model)
    points = [Point(r.label, r.bytes, r.kl) for r in reports if r.kl is not None and r.kl > 0]
    sections = [_make_table(card.parent, outputs, reports)]
    if any(file["name"].startswith(MMPROJ) for report in reports for file in report.files):
        sections.append("For images or sound, give llama.cpp the `mmproj` file too, as `--mmproj`.")
    texts = {}
    if points[1:]:
        texts[_chart_path(card)] = draw_chart(points)
        sections.append(f"![KL divergence against size]({quote(_chart_path(card).name)})")
    sections += [_ABOUT_KL] if points else []
    options = [output.job.options for output in outputs]
    blob = card_for_outputs(last.content.card, options, last.target, "\n\n".join(sections))
    texts[card] = read_whole(blob).decode()
    holder = _find_holder(card, outputs)
    for path, text in texts.items():
        if not holder:
            _require_replaceable(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_seal(text.encode()))
            if holder:  # so that --force may replace that folder
                mark(holder, path.relative_to(holder).as_posix())
        except OSError as error:
            raise RefoldError(f"{path}: cannot be written ({error.strerror}).") from error


def _make_table(folder: Path, outputs: Sequence[Output], reports: Sequence[ConvertReport]) -> str:
    pairs = sorted(
        zip(outputs, reports, strict=True),
        key=lambda pair: (pair[1].label.startswith(MMPROJ), pair[1].bytes),
    )
    rows = [
        {
            "Folder" if output.plan.in_folder else "File": _link_files(folder, output),
            "Size": format_size(report.bytes),
            "Bits per weight": f"{report.bits_per_weight:.2f}",
            "KL divergence": "" if report.kl is None else f"{report.kl:.3g}",
            "Same top token": "" if report.same_top is None else f"{report.same_top:.1%}",
        }
        for output, report in pairs
    ]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---", *["---:"] * len(columns[1:])]]
    lines += [[row[name].replace("|", "\\|") for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _link_files(folder: Path, output: Output) -> str:
    """Return the names of an output's files, each linked if it will be uploaded with the card."""
    links = []
    for path in final_paths(output.plan, output.destination.path):
        name = markdown.code(path.name)
        if isinstance(path, Path) and folder in path.parents:
            name = f"[{name}]({quote(path.relative_to(folder).as_posix())})"
        links.append(name)
    return "<br>".join(links)


def _resolve(location: Location) -> Path:
    """Follow the links of its folders, and not its own, which may lead to the source's card."""
    path = local_path(location)
    return Path(os.path.realpath(path.parent)) / path.name


def _chart_path(card: Path) -> Path:
    return card.with_name(f"{card.stem}-kl.svg")


def _find_holder(card: Path, outputs: Sequence[Output]) -> Path | None:
    """Return the folder that this run writes anew, if the card lies in one."""
    folders = (
        each.destination.path for each in outputs if each.plan.in_folder and not each.receipt
    )
    return next((path for path in folders if isinstance(path, Path) and path in card.parents), None)


def _seal(text: bytes) -> bytes:
    """Return the text with a last line by which an edit shows. Both formats take such a comment."""
    return text + b"\n<!-- Written by refold: %08x -->\n" % zlib.crc32(text)


def _require_replaceable(path: Path) -> None:
    if not os.path.lexists(path):
        return
    with suppress(OSError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size < _LARGEST:
            text = path.read_bytes().replace(b"\r\n", b"\n")
            if text == _seal(text[: -len(_seal(b""))]):
                return
    raise RefoldError(
        f"{path}: exists, and is not as --card wrote it, so refold leaves it alone. "
        "Move it away, or give --card another name."
    )
