"""Writes the support page from the tests' own lists."""

from refold.catalog import all_families, all_wrappers, family_named, multimodal_of
from refold.spellings.gguf.architectures import architectures_of
from tests.families import consumers, glm5_next, own_code, test_dense_wrapped, tiny
from tests.families.consumers import OWN_CODE, STAND_IN, WAY_BACK
from tests.layouts.megatron import families as megatron
from tests.layouts.mlx import families as mlx
from tests.support.oracles import ROOT
from tests.vllm_judge import families as vllm

PAGE = ROOT / "docs/reference/support.md"
NEWER_BUILD, ONLY_LOADED = "◆", "◇"
COLUMNS = ("hf", "gguf", "codebook", "mlx", "megatron")

TEXT = """\
# Support table

Which layouts hold each family, by transformers' `model_type` and by the names of its releases.
[What was checked](../evidence/checked.md) explains the tests behind the marks.

- **●** The layout's own engine has run refold's output, and agrees with transformers.
- **◆** The same, in tests that CI does not run: with a newer llama.cpp than build 9222, or vLLM.
- **◇** vLLM has loaded every weight, and has no kernel to run the model on a CPU.
- **◐** Checked against a stand-in, because that engine is not run here.
- **○** Follows from the same tables, and only refold has read it back.

A model may still be refused for a fact that the layout cannot state. `codebook` holds whatever
`gguf` does, and the [trainers' checkpoints](../guides/trainers.md) whatever `hf` does, except
torchtitan's. Any other architecture can be inspected, compared by name, resharded,
cast, decoded and merged.

## Families

{families}

{notes}

### Families with code of their own

transformers has no class for these, and their own code never runs. Each is tested as a stock model
under its release's names and keys. llama.cpp's converter must write the same tensors of that, and
llama.cpp and mlx-lm must compute the stock model's logits. Back in `hf`, a model gets
[the code of `--base`](differences.md#code-of-its-own), or else becomes its kin.

{own_code}

## Multimodal models

Each projector below is run in llama.cpp, and comes back from its
[mmproj file](../guides/multimodal.md). A model with none goes to `gguf` only with `--text-only`,
if its family has a `gguf` spelling.
mlx-vlm has run those that are marked under `mlx`, or that name the language models that it takes.
Megatron-Bridge has loaded and saved those under `megatron`, except Kimi K2.5, which is checked
against its mappings.
Two have code of their own. InternVL's gives the tensors of llama.cpp's converter, and comes back
as the stock `internvl`. MiniCPM-V's is compared with llama.cpp's script, and with a resampler that
the tests have.

{wrappers}

## Not supported

transformers and llama.cpp both know these too.

{others}

`scripts/generate` writes this page from the lists that the tests run.
"""


AS_STOCK = (*own_code.RELEASES, "minimax_m1")


def gguf_mark(name):
    newer = (*tiny.listed("NEWER"), *test_dense_wrapped.NEWER, glm5_next.NAME, "minimax_m1")
    wrapped = (setup.text for setup in tiny.listed("WRAPPED").values())
    run = name in (*tiny.FAMILIES, *own_code.RELEASES, *wrapped, *test_dense_wrapped.PINNED)
    return NEWER_BUILD if name in newer else OWN_CODE if run else WAY_BACK


def megatron_mark(name):
    inside = (tiny.listed("WRAPPED")[each].text for each in megatron.MULTIMODAL)
    bridged = name in (*megatron.BRIDGE_ONLY, *inside)
    return OWN_CODE if name in megatron.MEGATRON_CORE else STAND_IN if bridged else WAY_BACK


def vllm_mark(name):
    unjudged = name in vllm.NOT_RUN
    return "" if unjudged else ONLY_LOADED if name in vllm.ONLY_LOADS else NEWER_BUILD


def vllm_notes():
    reasons = vllm.NOT_RUN | vllm.ONLY_LOADS
    for name, why in vllm.AS_THE_SOURCE.items():
        reasons[name] = f"{why}, so it is compared with vLLM's own result for the source"
    for why in dict.fromkeys(reasons.values()):
        names = ", ".join(f"`{name}`" for name in sorted(reasons) if reasons[name] == why)
        yield f"- {names} in vLLM: {why}."


def other_layouts(family):
    for layout in consumers.WRITTEN:
        if layout.name not in COLUMNS and layout.holds(family):
            judge = (family.name, layout.name) in consumers.PAIRS and consumers.JUDGES.get(
                layout.name
            )
            usual = consumers.STAND_IN if layout.name == "torchtitan" else WAY_BACK  # it only loads
            yield f"`{layout.name}` {judge.mark if judge else usual}"


def family_row(name, family):
    architectures = dict.fromkeys(f"`{each.name}`" for each in architectures_of(family))
    return [
        f"`{name}`",
        ", ".join(family.releases),
        OWN_CODE if name in tiny.LOADABLE else STAND_IN if name in AS_STOCK else "",
        vllm_mark(name),
        f"{gguf_mark(name)} {', '.join(architectures)}" if architectures else "",
        OWN_CODE if name in mlx.JUDGED else "",
        megatron_mark(name) if family.spellings("megatron") else "",
        ", ".join(other_layouts(family)),
    ]


def own_code_rows():
    for name, release in sorted(own_code.RELEASES.items()):
        stock = (
            f"`{release.kin}`" if release.kin else "none: a Llama whose layers the test replaces"
        )
        converter = (
            f"as `{release.converter_class}`" if release.converter_class else "its own class"
        )
        yield [f"`{name}`", stock, converter]
    yield [
        "`minimax_m1`",
        "none: a `minimax` that the test makes rotate half a head",
        "its own class",
    ]


def tower_mark(kind):
    if kind.own_code:  # by test_own_towers.py
        return STAND_IN
    setups = [setup for setup in tiny.listed("WRAPPED").values() if setup.kind == kind.name]
    return OWN_CODE if any(not setup.newer for setup in setups) else NEWER_BUILD


def wrapper_rows():
    rows, setups = {}, tiny.listed("WRAPPED")
    bridged = {setups[name].kind for name in (*megatron.MULTIMODAL, *megatron.ONLY_MAPPED)}
    for kind in all_wrappers():
        text = f"`{kind.text}`" + ", or another" * kind.any_text
        in_mlx = ", ".join(f"`{name}`" for name in kind.mlx) if kind.any_text else OWN_CODE
        cells = (
            ", ".join(kind.releases),
            text,
            in_mlx if kind.mlx else "",
            STAND_IN * (kind.name in bridged),
            {},
        )
        projectors = rows.setdefault(kind.name, cells)[-1]
        spellings = (each for tower in kind.towers for each in tower.spellings("gguf"))
        names = (f"`{each.name}` {tower_mark(kind)}" for each in spellings)
        projectors |= dict.fromkeys(names)
    return [[f"`{name}`", *cells, ", ".join(each)] for name, (*cells, each) in sorted(rows.items())]


def is_known(name):
    return bool(family_named(name) or multimodal_of({"model_type": name}))


def unsupported_rows():
    by_reason = {}
    for name, reason in tiny.listed("UNSUPPORTED").items():
        if not is_known(name):
            by_reason.setdefault(reason, []).append(f"`{name}`")
    return [[", ".join(names), reason] for reason, names in by_reason.items()]


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def page():
    families = [family_row(*each) for each in sorted(all_families().items())]
    notes = [f"- `{name}` in `gguf`: {why}." for name, why in tiny.listed("UNJUDGED").items()]
    notes += [f"- `{name}` in `mlx`: {why}." for name, why in mlx.KNOWN_TO_MLX_LM.items()]
    return TEXT.format(
        families=table(
            [
                "Family",
                "Releases",
                "`hf`",
                "`hf` in vLLM",
                "`gguf`",
                "`mlx`",
                "`megatron`",
                "Others",
            ],
            families,
        ),
        notes="\n".join([*notes, *vllm_notes()]),
        own_code=table(["Family", "Kin", "In llama.cpp's converter"], own_code_rows()),
        wrappers=table(
            ["Model", "Releases", "Language model", "`mlx`", "`megatron`", "Projectors"],
            wrapper_rows(),
        ),
        others=table(["Types", "Why"], unsupported_rows()),
    )
