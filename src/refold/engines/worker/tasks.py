"""The worker's tasks, and how each ends."""

import traceback
from typing import IO

import torch
import transformers

from refold.engines.channel import Channel, Message
from refold.engines.worker.importance import collect_importance
from refold.engines.worker.network import Network
from refold.engines.worker.refusal import NoClassError, RefusalError
from refold.engines.worker.sensitivity import measure_sensitivity
from refold.engines.worker.sequential import calibrate

_TASKS = {
    "importance": collect_importance,
    "sensitivity": measure_sensitivity,
    "calibration": calibrate,
}


def serve(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    """Do one task. The last message is `done` with its result, or else `failed`."""
    channel = Channel(incoming, outgoing)
    try:
        result = _perform(channel, channel.receive())
    except EOFError:
        return  # refold has gone
    except Exception as error:
        traceback.print_exc()
        channel.send(request="failed", **_explain(error))
    else:
        channel.send(request="done", **result)


def _perform(channel: Channel, task: Message) -> Message:
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise RefusalError(f"transformers is at {transformers.__version__}, and 5 is needed.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(task["threads"])
    with torch.no_grad():
        network = Network(channel, task)
        return _TASKS[task["task"]](network) | {"device": network.device.type}


def _explain(error: Exception) -> Message:
    """Return the cause and its kind. After a transient one, the same command may succeed."""
    if isinstance(error, RefusalError):
        return {
            "cause": str(error),
            "kind": "no class" if isinstance(error, NoClassError) else "final",
        }
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        cause = "it ran out of memory. Close other programs, or give another --device."
        return {"cause": cause, "kind": "transient"}
    if isinstance(error, OSError) and error.strerror:
        return {
            "cause": f"{error.filename or 'a work file'}: {error.strerror}.",
            "kind": "transient",
        }
    said = " ".join(str(error).split())[:500]
    cause = f"transformers {transformers.__version__} could not run the model."
    return {"cause": f"{cause}\n{type(error).__name__}: {said}", "kind": "final"}
