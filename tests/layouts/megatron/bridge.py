"""Megatron-Bridge's mappings, applied to an HF folder's tensors on one rank.

The package cannot be imported without a GPU, so its functions are run from their source.
"""

import __future__

import ast
import copy
import re
from types import SimpleNamespace

from tests.support import oracles
from tests.support.models import torch

MODELS = oracles.ROOT / ".oracles/bridge/megatron/bridge/models"
_HELPERS = ("conversion/param_mapping.py", "deepseek/common.py", "qwen/modeling_qwen35/hybrid.py")


class Mapping:
    """It records what any of the mapping classes was given."""

    def __init__(self, megatron_param, hf_param=None, **parts):
        parts.pop("transpose_on_export", None)
        self.megatron_param, self.hf_param = megatron_param, hf_param or parts

    def resolve(self, _):
        return self

    @staticmethod
    def register_module_type(*_):
        pass


def _functions(file):
    """Return a module's functions, and its classes with nothing but their methods."""
    source = oracles.file(MODELS / file).read_text()
    names = {"torch": torch, "copy": copy.copy, "MegatronMappingRegistry": lambda *each: each}
    names["moe_experts_stored_packed"] = lambda hf, _: hf.state.source.has_glob("*.gate_up_proj")
    kept = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name.endswith("Bridge"):
            node.bases, node.decorator_list = [], []
            node.body = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            kept.append(node)
        elif isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            kept.append(node)
    names |= {
        kind: type(kind, (Mapping,), {})
        for kind in re.findall(r"\w+Mapping\w*\b(?<!Registry)", source)
    }
    code = compile(ast.Module(kept, []), file, "exec", __future__.annotations.compiler_flag)
    exec(code, names)
    return names


def mapped(file, kind, config, args, stored, wanted):
    """Return the tensors of the `wanted` names, and the names of those that it made them from."""
    names, helpers = _functions(file), {}
    for helper in _HELPERS:
        helpers |= {k: v for k, v in _functions(helper).items() if not isinstance(v, type)}
    names |= helpers | names
    source = SimpleNamespace(
        get_all_keys=stored.keys, has_glob=lambda glob: any(glob.strip("*") in n for n in stored)
    )
    bridge = names[kind]()
    bridge.hf_config = config
    bridge.hf_pretrained = SimpleNamespace(state=SimpleNamespace(source=source))
    mappings, tensors, used = bridge.mapping_registry(), {}, set()
    for name in wanted:
        for mapping in mappings:
            if match := re.fullmatch(
                re.escape(mapping.megatron_param).replace(r"\*", r"(\d+)"), name
            ):
                templates = mapping.hf_param
                templates = templates if isinstance(templates, dict) else {"only": templates}
                parts = {
                    k: t.replace("*", "{}").format(*match.groups()) for k, t in templates.items()
                }
                used.update(parts.values())
                parts = {key: stored[part] for key, part in parts.items()}
                tensors[name] = _merged(type(mapping).__name__, parts, args, helpers, match)
                break
    return tensors, used


def _merged(kind, parts, args, helpers, match):
    if kind == "QKVMapping":
        return helpers["merge_qkv_weights"](args, **parts)
    if kind == "GatedMLPMapping":
        return torch.cat([parts["gate"], parts["up"]])
    if kind == "GDNLinearMappingSeparate":
        fused = helpers["_fuse_gdn_separate_to_grouped"](args, **parts)
        return helpers["merge_gdn_linear_weights"](args, *fused)
    if kind == "GDNLinearMapping":
        return helpers["merge_gdn_linear_weights"](args, **parts)
    if kind.startswith("Fused"):
        return parts["only"][int(match.groups()[-1])]
    return parts["only"] - int(kind == "RMSNorm2ZeroCenteredRMSNormMapping")
