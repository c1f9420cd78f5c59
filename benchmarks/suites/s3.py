"""From S3 to S3, against a download and an upload of the same bytes. moto serves on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest import mock

import boto3

from benchmarks import inputs
from benchmarks.measure import measure, output, python, refold, row
from tests.support.s3 import environment

# moto reads a whole object to answer for any range of it, so large files would time only that.
SHARDS = ("--max-shard-size", "32MB")
# boto3's transfers, which the AWS program makes too: ranges and parts of 8 MiB, on ten threads.
DOWNLOAD_AND_UPLOAD = """
import boto3, os, sys
s3, folder = boto3.client("s3"), sys.argv[1]
os.mkdir(folder)
listing = s3.list_objects_v2(Bucket="bench", Prefix="model/")["Contents"]
names = [each["Key"].removeprefix("model/") for each in listing]
for name in names:
    s3.download_file("bench", f"model/{name}", f"{folder}/{name}")
for name in names:
    s3.upload_file(f"{folder}/{name}", "bench", f"copy/{name}")
"""


@contextmanager
def serving():
    """Yield a client of a server in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        mock.patch.dict(os.environ, environment(port), clear=True),
        subprocess.Popen(command, **quiet) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield boto3.client("s3")
        finally:
            server.kill()


def delete(s3, prefix):
    for each in s3.list_objects_v2(Bucket="bench", Prefix=prefix).get("Contents", ()):
        s3.delete_object(Bucket="bench", Key=each["Key"])


def run():
    shards = output("shards")
    refold("convert", inputs.llama_1b(), shards, *SHARDS, runs=1)
    with serving() as s3:
        s3.create_bucket(Bucket="bench")
        for path in shards.iterdir():
            s3.upload_file(path, "bench", f"model/{path.name}")
        output("shards")
        theirs = python(DOWNLOAD_AND_UPLOAD, output("copy"))
        output("copy"), delete(s3, "copy/")
        for title, flags in (("resharded", ()), ("to F16", ("--dtype", "f16"))):
            command = ("convert", "s3://bench/model", "s3://bench/out", "--max-shard-size", "1GB")
            ours = measure(sys.executable, "-m", "refold", *command, *flags)
            delete(s3, "out/")
            against = "boto3's download and upload"
            yield row(f"Llama 1B from S3 to S3, {title}", ours, against, theirs, at_most=1.5)
