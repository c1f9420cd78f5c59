"""Writes the reference of flags from the commands, and of `--set` keys from the layouts."""

import typer

from refold.cli.commands import app
from refold.pipeline.registry import all_layouts
from tests.manual.support_table import table
from tests.support.oracles import ROOT

PAGE = ROOT / "docs/reference/flags.md"
TEXT = """\
# Commands and flags

Every flag has a [Python keyword](python.md) of the same name. `scripts/generate` writes this page.

| Exit status | Meaning |
|---|---|
| 0 | done, or the same |
| 1 | `diff`, `--verify` or `--check` found a difference or a problem |
| 2 | the job could not be done, or was [refused](differences.md) |
| 130 | Ctrl-C |

{commands}

## `--set` keys

`--set KEY=VALUE` gives a fact of the model by the key that transformers has for it, with a dot
inside a section: `rope_scaling.factor=8`. `refold explain FAMILY --layout hf` lists the facts.
`null` removes one, and `@FILE` reads a value from a file. `chat_template` works in any layout.
These further keys belong to the layout that is read or written:

{keys}
"""
_OF_A_RUN = "Megatron's own switch, if the run's files do not state it"
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
# A layout's key that is missing here stops the page from being written.
MEANINGS = {
    "*.*": "any key of a GGUF, such as `general.name`",
    "activation_scheme": "how a server quantizes activations",
    "conv_template": "the chat format",
    "decoder_first_pipeline_num_layers": "the layers of the first stage",
    "decoder_last_pipeline_num_layers": "the layers of the last stage",
    "embedding_shard_axis": "the axis along which ranks share the embedding",
    "enable_fp32_lm_head": "store the head in F32",
    "expert_tensor_parallel_size": "the ranks that share one expert",
    "fan_in_fan_out": "whether an adapter's base stores its matrices transposed",
    "fuse_w13": "store gate and up as one tensor",
    "group_size": "how many weights of a row share a scale",
    "init_lora_weights": "`true` says that an adapter belongs to the unchanged base",
    "layer_spec": "whose names the layers get: `gpt`, `slime` or `hybrid`",
    "layernorm_zero_centered_gamma": _OF_A_RUN,
    "lora_alpha": "an adapter's alpha",
    "make_vocab_size_divisible_by": "each rank's share of the vocabulary is a multiple of this",
    "module_names": "the dialect whose names an adapter gets",
    "moe_grouped_gemm": "name experts as Transformer Engine's grouped GEMM does",
    "moe_router_pre_softmax": _OF_A_RUN,
    "non_homogeneous_layers": "in `torch_dist`, number the layers instead of stacking them",
    "quant_method": "which form of the config states the scheme",
    "rotary_interleaved": _OF_A_RUN,
    "scale_fmt": "`ue8m0` makes each scale a power of two",
    "transformer_impl": "`transformer_engine` or `local`",
    "use_rslora": "whether an adapter's scale is over the root of its rank",
    **dict.fromkeys(_SAMPLING, "a default for sampling"),
}


def _command(name, command):
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    rows = [
        [f"`{_usage(each)}`", each.help]
        for each in command.params
        if each.param_type_name == "option"
    ]
    heading = f"## refold {name}\n\n`{' '.join(['refold', name, *arguments])}`: {command.help}"
    return f"{heading}\n\n{table(['Flag', 'Meaning'], rows)}" if rows else heading


def _usage(flag):
    value = "" if flag.is_flag else f" {flag.metavar or 'VALUE'}"
    return f"{flag.opts[0]}{value}".replace("|", "\\|")


def _keys():
    owners = {}
    for layout in all_layouts():
        typed = [(key, f" with `{q}`") for q, keys in layout.quant_settings.items() for key in keys]
        for key, where in [*((key, "") for key in layout.settings), *typed]:
            if not key.startswith("!"):
                owners.setdefault(key, {})[f"`{layout.name}`{where}"] = None
    return [[f"`{key}`", ", ".join(each), MEANINGS[key]] for key, each in sorted(owners.items())]


def page():
    commands = typer.main.get_command(app).commands
    return TEXT.format(
        commands="\n\n".join(_command(*each) for each in commands.items()),
        keys=table(["Key", "Layouts", "Meaning"], _keys()),
    )
