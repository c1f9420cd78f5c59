"""`refold layouts`."""

from refold.cli.terminal import show, show_table
from refold.pipeline.registry import all_layouts
from refold.pipeline.trainers import all_trainers


def command() -> None:
    """List the layouts that refold reads and writes."""
    layouts = sorted(all_layouts(), key=lambda layout: (layout.name != "hf", layout.name))
    for kind in ("model", "adapter"):
        show(f"Layouts of {kind}s")
        rows = []
        for layout in (layout for layout in layouts if layout.kind == kind):
            rows.append((layout.name, layout.summary + ("" if layout.writable else " (read only)")))
            if layout.flags and layout.writable:
                rows.append(("", "  " + " ".join(f"--{f.replace('_', '-')}" for f in layout.flags)))
            if layout.quants:
                rows.append(("", f"  --quant {' '.join(layout.quants)}"))
        if kind == "model":
            rows += [(each.name, f"{each.summary} (read only)") for each in all_trainers()]
        show_table(rows, "  ")
        show()
    show("--from and --to also take the path of a layout file.")
