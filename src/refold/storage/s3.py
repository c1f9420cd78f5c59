"""The requests that write to a bucket of S3. Reading goes through `buckets.py`, as any URL does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from refold.basics.errors import TransientError
from refold.storage.buckets import open_filesystem
from refold.storage.retrying import (
    ATTEMPTS,
    FIRST_CONTACT_ATTEMPTS,
    UnavailableError,
    with_retries,
)

_LABEL = "refold"  # the one key of an object's metadata
_DELETED_AT_ONCE = 1000


class Listed(NamedTuple):
    """An object, or a part of an upload."""

    size: int
    etag: str


class MissingError(TransientError):
    """There is no such object or upload."""


class Bucket:
    """Every failure is a TransientError: even a refusal may be of credentials that just expired."""

    def __init__(self, name: str) -> None:
        self.name, self._attempts = name, FIRST_CONTACT_ATTEMPTS
        self._filesystem, _ = open_filesystem(self.url(""))

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    def list(self, prefix: str, *, deep: bool = True) -> Iterator[tuple[str, Listed]]:
        """Yield the objects whose keys start so. Unless `deep`, only those with no further `/`."""
        options = {} if deep else {"Delimiter": "/"}
        while True:
            page = self._call("list_objects_v2", prefix, Prefix=prefix, **options)
            for each in page.get("Contents", ()):
                yield each["Key"], Listed(each["Size"], each["ETag"])
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def label(self, key: str) -> str | None:
        """Return an object's label, which may be empty, or None if there is no such object."""
        try:
            metadata = self._call_on(key, "head_object").get("Metadata", {})
        except MissingError:
            return None
        return next((str(text) for name, text in metadata.items() if name.lower() == _LABEL), "")

    def read(self, key: str) -> bytes | None:
        """Return a small object, or None if there is none."""
        try:
            return bytes(self._retry(key, lambda: self._filesystem.cat_file(self.url(key))))
        except MissingError:
            return None

    def write(self, key: str, data: bytes) -> None:
        self._call_on(key, "put_object", Body=data)

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _DELETED_AT_ONCE):
            batch = [{"Key": key} for key in keys[start : start + _DELETED_AT_ONCE]]
            answer = self._call("delete_objects", keys[start], Delete={"Objects": batch})
            for error in answer.get("Errors", ()):
                raise TransientError(
                    f"{self.url(error['Key'])}: cannot be deleted ({error['Code']})."
                )

    def start_upload(self, key: str, label: str) -> str:
        """Return the id of a new upload. No reader sees it until it is completed."""
        answer = self._call_on(key, "create_multipart_upload", Metadata={_LABEL: label})
        return str(answer["UploadId"])

    def uploads(self, key: str) -> Sequence[str]:
        """Return the ids of the unfinished uploads to this key."""
        answer = self._call("list_multipart_uploads", key, Prefix=key)
        return [each["UploadId"] for each in answer.get("Uploads", ()) if each["Key"] == key]

    def upload_part(self, key: str, upload: str, number: int, data: bytes) -> None:
        """Upload a part. Their numbers count from 0."""
        self._call_on(key, "upload_part", UploadId=upload, PartNumber=number + 1, Body=data)

    def copy_part(
        self, key: str, upload: str, number: int, origin: str, span: range | None
    ) -> None:
        """Have the server fill a part from a range of another object, or from all of it."""
        options = {"CopySourceRange": f"bytes={span[0]}-{span[-1]}"} if span else {}
        place = {"UploadId": upload, "PartNumber": number + 1}
        source = {"Bucket": self.name, "Key": origin}
        self._call_on(key, "upload_part_copy", CopySource=source, **place, **options)

    def parts(self, key: str, upload: str) -> dict[int, Listed]:
        """Return the parts that the server has, by number."""
        found: dict[int, Listed] = {}
        while True:
            after = max(found, default=-1) + 1
            page = self._call_on(key, "list_parts", UploadId=upload, PartNumberMarker=after)
            for each in page.get("Parts", ()):
                found[each["PartNumber"] - 1] = Listed(each["Size"], each["ETag"])
            if not page.get("IsTruncated"):
                return found

    def complete_upload(self, key: str, upload: str, parts: Sequence[Listed]) -> None:
        listing = [{"PartNumber": n, "ETag": part.etag} for n, part in enumerate(parts, 1)]
        options = {"UploadId": upload, "MultipartUpload": {"Parts": listing}}
        self._call_on(key, "complete_multipart_upload", **options)

    def abort_upload(self, key: str, upload: str) -> None:
        self._call_on(key, "abort_multipart_upload", UploadId=upload)

    def _call_on(self, key: str, method: str, **options: Any) -> Any:
        return self._call(method, key, Key=key, **options)

    def _call(self, method: str, subject: str, **options: Any) -> Any:
        call = self._filesystem.call_s3
        return self._retry(subject, lambda: call(method, Bucket=self.name, **options))

    def _retry(self, subject: str, request: Callable[[], Any]) -> Any:
        try:
            answer = with_retries(self.url(subject), request, self._attempts)
        except UnavailableError as error:
            if error.status == 404:
                raise MissingError(str(error)) from None
            raise TransientError(
                f"{self.url(subject)}: the server refused with status {error.status}. "
                "Check your credentials, and that they may list, read, write and delete there."
            ) from None
        except TransientError:
            self._attempts = FIRST_CONTACT_ATTEMPTS  # or the job would wait as long again to end
            raise
        self._attempts = ATTEMPTS
        return answer
