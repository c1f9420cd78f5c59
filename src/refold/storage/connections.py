"""One client of S3 for a whole job, since each costs 15 MB and a tenth of a second.

None outlives its job, so that the next one takes the credentials and the endpoint of its own time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_clients: ContextVar[dict[str, Any]] = ContextVar("clients")


@contextmanager
def sharing_clients() -> Iterator[None]:
    token = _clients.set({})
    try:
        yield
    finally:
        _clients.reset(token)


def shared_client(kind: str, connect: Callable[[], Any]) -> Any:
    """Return the job's client of this kind, or outside a job a new one."""
    clients = _clients.get({})
    if kind not in clients:
        clients[kind] = connect()
    return clients[kind]
