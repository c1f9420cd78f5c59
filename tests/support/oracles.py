"""The programs, libraries and models that refold is checked against."""

import importlib
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REAL = ROOT.parent / "shared" / "real"
LLAMA_CPP = ROOT / ".oracles" / "llama.cpp"
LLAMA_CPP_SCRIPTS = ROOT / ".oracles" / "llama.cpp-scripts"
OLLAMA = ROOT / ".oracles" / "ollama" / "bin" / "ollama"
TRAINERS = ROOT / ".oracles" / "trainers"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = bool(os.environ.get("REFOLD_QUICK"))  # no oracle is used, even if it is installed


def unavailable(what):
    """A missing oracle skips for a user, and fails under .ci/run."""
    if os.environ.get("REFOLD_REQUIRE_ORACLES"):
        pytest.fail(f"{what} is not available")
    pytest.skip(f"{what} is not available", allow_module_level=True)


def module(name):
    try:
        return unavailable(name) if QUICK else importlib.import_module(name)
    except ImportError:
        return unavailable(name)


def file(path):
    return path if path.exists() and not QUICK else unavailable(path.name)


def hub_model(name, patterns=("*.json", "*.txt", "*.model", "model.safetensors")):
    if QUICK:
        unavailable(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception:
        return unavailable(name)
