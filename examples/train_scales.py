"""Train the scales of a GGUF's quantized experts toward their float teacher.

    python examples/train_scales.py TEACHER SOURCE.gguf WORK_FOLDER

It needs torch and safetensors. A real run would minimise a loss on text; this one only pulls each
weight toward the teacher's, so it needs no data.
"""

import json
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import refold

STEPS = 40


def weight(arrays, name, shape):
    """The float weight of a tensor of any quantized type. Gradients reach its scales."""

    def field(key, absent):
        array = arrays.get(f"{name}.{key}")
        return (
            absent if array is None else array.repeat_interleave(shape[-1] // array.shape[-1], -1)
        )

    levels = arrays[f"{name}.codes"]
    if f"{name}.codebook" in arrays:
        levels = arrays[f"{name}.codebook"][levels.long()].flatten(-2)
    levels = levels * field("signs", 1) + field("deltas", 0) / 8
    scales = field("scales", 1) * field("subscales", 1)
    return scales * levels + field("offsets", 0) * field("suboffsets", 1)


def trained_scales(arrays, name, target):
    """A gain on each scale is trained, so that one learning rate suits every type."""
    key = f"{name}.scales"
    gains = torch.ones_like(arrays[key], requires_grad=True)
    optimizer = torch.optim.Adam([gains], lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        student = weight(arrays | {key: arrays[key] * gains}, name, target.shape)
        (student - target).square().sum().backward()
        optimizer.step()
        schedule.step()
    return arrays[key] * gains.detach()


def train(student, teacher):
    targets = refold.open(teacher, to="gguf", dtype="f32")  # under the student's names; lazy
    tensors = json.loads((student / "codebook.json").read_text())["tensors"]
    for file in sorted({entry["file"] for entry in tensors.values()}):
        arrays = load_file(student / file)
        for name, entry in tensors.items():
            # The one-byte scales of the FP4 types are too coarse for small steps.
            if "_exps." in name and f"{name}.scales" in arrays and "FP4" not in entry["type"]:
                target = torch.from_numpy(np.asarray(targets[name]))
                arrays[f"{name}.scales"] = trained_scales(arrays, name, target)
        save_file(arrays, student / "saving")  # the loaded arrays still map the old file
        (student / "saving").replace(student / file)


def main(teacher, source, work):
    student, result = Path(work) / "student", Path(work) / "trained.gguf"
    refold.convert(source, student, to="codebook")
    train(student, teacher)
    refold.convert(student, result)

    for label, path in (("before", source), ("after", result)):
        errors = refold.diff(teacher, path, only="experts").errors
        print(f"Mean error of the experts {label}: {statistics.mean(errors.values()):.4f}")
    for group, counts in refold.diff(source, result, bytes=True).groups.items():
        print(f"{group}: {counts['mismatches']} of {counts['tensors']} tensors changed")


if __name__ == "__main__":
    main(*sys.argv[1:])
