"""Messages between refold and its worker: a line of JSON, and then the bytes of its arrays."""

import json
from typing import IO, Any

import numpy as np

Message = dict[str, Any]


class Channel:
    """A value at the top of a message may be a NumPy array of a plain type."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def send(self, **message: Any) -> None:
        """Raise EOFError if the other side has gone."""
        arrays = {key: value for key, value in message.items() if isinstance(value, np.ndarray)}
        plain = {key: value for key, value in message.items() if key not in arrays}
        described = {key: (array.dtype.str, array.shape) for key, array in arrays.items()}
        try:
            self._outgoing.write(json.dumps([plain, described]).encode() + b"\n")
            for array in arrays.values():
                self._outgoing.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._outgoing.flush()
        except OSError as error:
            raise EOFError from error

    def receive(self) -> Message:
        """Raise EOFError if the other side has gone."""
        line = self._incoming.readline()
        if not (line.startswith(b"[{") and line.endswith(b"]\n")):
            raise EOFError
        message, described = json.loads(line)
        for key, (dtype, shape) in described.items():
            message[key] = array = np.empty(shape, dtype)
            space = array.reshape(-1).view(np.uint8).data
            if self._incoming.readinto(space) != array.nbytes:  # type: ignore[attr-defined]
                raise EOFError
        return dict(message)

    def ask(self, request: str, **details: Any) -> Message:
        self.send(request=request, **details)
        return self.receive()
