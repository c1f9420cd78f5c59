"""Starting an engine, and reading what it gave."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from refold.basics.errors import RefoldError
from refold.containers.gguf.reader import read_file
from refold.storage import system
from refold.storage.blob import Blob
from refold.storage.local import LocalFile
from refold.tensors import ops
from refold.tensors.codec import F32
from refold.tensors.leaves import Stored
from refold.tensors.tensor import Tensor

_PROGRAMS = ("llama-tokenize", "llama-results")
_INSTALL = {"transformers": "transformers torch", "mlx-lm": "mlx-lm"}
# A float32 cache and no flash attention, so that only the weights' types add error.
_PRECISE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "-fit", "off")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
_FAILURE = re.compile("error|GGML_ASSERT", re.IGNORECASE)
_LAST_LINES = 3
# llama-results aborts where both its ids and its logits need padding to 16 bytes. So the text is
# lengthened, by characters that each start a token, until the ids need none.
_TOKENS_IN_STEP, _FILLER = 4, "\n" + "1a." * 8


@dataclass(frozen=True)
class Answer:
    engine: str
    ids: list[int] | None  # of the whole text; None without a tokenizer
    ran: list[int]
    logits: Tensor  # it starts with a row for each of `ran`
    missing: list[str] = field(default_factory=list)  # weights that the engine made up


def require_llama_cpp() -> None:
    if absent := [program for program in _PROGRAMS if not shutil.which(program)]:
        raise RefoldError(
            f"--run: llama.cpp's {absent[0]} is not on PATH. Install llama.cpp, as with "
            "`brew install llama.cpp` or `conda install llama.cpp`, or add its bin folder to PATH."
        )


def require_python(python: str) -> None:
    if not shutil.which(python):
        raise RefoldError(f"--python {python}: no such program. Name a Python's executable.")


def ask_llama_cpp(label: str, model: Path, text: str, tokens: int, work: Path) -> Answer:
    prompt, results = work / f"{label}.txt", work / f"{label}.results"

    def tokenize(part: str, *flags: str) -> list[int]:
        prompt.write_bytes(part.encode())
        command = ["llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", *flags]
        return list(json.loads(_output(command, "llama.cpp", label).splitlines()[-1]))

    ids = start = tokenize(text)
    tokens = max(tokens - tokens % _TOKENS_IN_STEP, _TOKENS_IN_STEP)
    # llama-results takes only text, and all of it at once.
    while True:
        text = text[: len(text) * tokens // max(len(start), tokens)]
        if len(start := tokenize(text, "--no-parse-special")) <= tokens:
            break
    filled = start
    for character in _FILLER:
        if len(filled) % _TOKENS_IN_STEP == 0:
            break
        filled = tokenize(text := text + character, "--no-parse-special")
    size = str(len(filled) + 1)
    command = ["llama-results", "-m", model, "-bf", prompt, "-o", results, "-c", size, "-b", size]
    _output([*command, *_PRECISE], "llama.cpp", label)
    stored = read_file(Blob.of(LocalFile(results))).tensors
    ran, logits = stored["tokens"].array().ravel().tolist(), stored["logits"]
    logits = ops.reshape(logits, (len(ran), logits.size // len(ran)))
    return Answer("llama.cpp", ids, ran[: len(start)], logits)


def ask_python(
    label: str, engine: str, python: str, model: Path, request: dict[str, object], work: Path
) -> Answer:
    """Run an engine in another Python and return its answer. `in_python.py` describes `request`."""
    asked, answered, logits = (work / f"{label}.{end}" for end in ("request", "result", "f32"))
    asked.write_text(json.dumps(request), encoding="utf-8")
    script = Path(__file__).with_name("in_python.py")
    _output([python, script, engine, model, asked, answered, logits], engine, label)
    if not answered.exists():
        raise RefoldError(f"--python {python}: gave no result. Name a Python's executable.")
    result = json.loads(answered.read_bytes())
    if "absent" in result:
        raise RefoldError(
            f"--run: {python} has no {result['absent']}, which {label} needs. Install it with "
            f"`{python} -m pip install {_INSTALL[engine]}`, or name another Python with --python."
        )
    blob, rows = Blob.of(LocalFile(logits)), len(result["ran"])
    stored = Stored(blob, (rows, blob.size // 4 // rows), F32)
    name = f"{engine} {result['version']}"
    return Answer(name, result["ids"], result["ran"], stored, result["missing"])


def engine_environment() -> dict[str, str]:
    """Return this process's, with no network and none of llama.cpp's flags."""
    own = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    return own | _OFFLINE


def describe_failure(status: int, stderr: str) -> list[str]:
    """Return the few lines that say why a process failed."""
    lines = [line.strip()[:300] for line in stderr.splitlines() if line.strip()]
    errors = [line for line in lines if _FAILURE.search(line) and not line.startswith("raise ")]
    others = [line for line in lines if not line.startswith("warning:")]
    if system.ran_out_of_memory(status):
        return ["It was killed, as happens when memory runs out."]
    if (crash := system.crash_name(status)) and not errors:
        return [f"It crashed ({crash}), and did not say why."]
    return (errors or others)[-_LAST_LINES:] or [f"It exited with status {status}."]


def _output(command: Sequence[object], engine: str, label: str) -> str:
    try:
        done = subprocess.run(
            list(map(str, command)),
            env=engine_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise RefoldError(f"--run: {command[0]} cannot be started ({error.strerror}).") from error
    if done.returncode == 0:
        return done.stdout
    said = "\n".join(describe_failure(done.returncode, done.stderr))
    advice = " --layers makes a smaller model." if system.ran_out_of_memory(done.returncode) else ""
    raise RefoldError(f"--run: {engine} could not run {label}.\n{said}{advice}")
