import itertools

import pytest

from refold.storage import retrying
from refold.write import plan
from refold.write.bucket import parts, upload
from tests.release import inputs
from tests.support.s3 import serve_s3

PART = 150_000
_numbers = itertools.count()


class Bucket:
    """A new bucket, seen through s3fs and not through refold."""

    def __init__(self, filesystem):
        self.filesystem, self.name = filesystem, f"bucket-{next(_numbers)}"
        filesystem.mkdir(self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def call(self, method, **options):
        return self.filesystem.call_s3(method, Bucket=self.name, **options)

    def contents(self, work=True):
        return {
            each["Key"]: self.filesystem.cat_file(self / each["Key"]) if each["Size"] else b""
            for each in self.call("list_objects_v2").get("Contents", ())
            if work or "refold-partial" not in each["Key"]
        }

    def put(self, files):
        for key, data in files.items():
            self.call("put_object", Key=key, Body=data)

    def uploads(self):
        return self.call("list_multipart_uploads").get("Uploads", [])


@pytest.fixture(scope="module")
def new_bucket():
    """Parts are small here, and the server still refuses any but the last that is smaller."""
    with serve_s3() as filesystem, pytest.MonkeyPatch.context() as patch:
        patch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", PART)
        patch.setattr(parts, "PART_BYTES", PART)
        patch.setattr(upload, "_COPIED_PART_BYTES", 2 * PART)
        patch.setattr(plan, "TILE_BYTES", 40_000)
        patch.setattr(retrying, "FIRST_WAIT", 0.0003)
        yield lambda: Bucket(filesystem)


@pytest.fixture
def bucket(new_bucket):
    return new_bucket()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket") / "source"
    inputs.model(folder, "llama", tokenizer=True, num_hidden_layers=1)
    return folder
