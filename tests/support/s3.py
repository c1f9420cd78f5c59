"""moto's S3 on loopback. The client gets dummy credentials, and looks for no others."""

import contextlib
import logging
import os
from unittest import mock

from tests.support import oracles


def environment(port):
    """The variables of a process that talks to this server, and to no instance's metadata."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return others | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def serve_s3():
    """Yield an s3fs filesystem. moto keeps its buckets for as long as the process lives."""
    moto, s3fs = oracles.module("moto.server"), oracles.module("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        with mock.patch.dict(os.environ, environment(server.get_host_and_port()[1]), clear=True):
            yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    finally:
        server.stop()
