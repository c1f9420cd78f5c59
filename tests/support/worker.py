"""The worker in a thread of this process, which has already spent the seconds to import torch."""

import contextlib
import os
import threading
from pydoc_data.topics import topics

from refold.engines.channel import Channel
from tests.support import oracles

oracles.module("transformers")


@contextlib.contextmanager
def in_a_thread(*_):
    """Stands in for `worker_process._starting`."""
    from refold.engines.worker.tasks import serve

    (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
    with open(its_input, "rb") as incoming, open(its_output, "wb", buffering=0) as outgoing:
        thread = threading.Thread(target=serve, args=(incoming, outgoing))
        thread.start()
        try:
            with open(our_input, "rb") as answers, open(our_output, "wb") as requests:
                yield Channel(answers, requests)
        finally:
            thread.join()


def prose(characters=20_000):
    return " ".join(" ".join(text for _, text in sorted(topics.items())).split())[:characters]
