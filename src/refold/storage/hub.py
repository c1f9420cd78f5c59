"""A repository on the Hugging Face hub, at one commit. huggingface_hub keeps the cache."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, parse_hf_uri  # type: ignore[attr-defined]

from refold.basics.errors import RefoldError
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source, entries_under
from refold.storage.local import LocalFile, LocalFolder
from refold.storage.remote import RemoteFile
from refold.storage.retrying import FIRST_CONTACT_ATTEMPTS, UnavailableError, with_retries

_CACHE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


@dataclass(frozen=True)
class HubPlace:
    repository: str
    path: str = ""
    revision: str | None = None
    kind: str = "model"


class _HubFile(RemoteFile):
    """Its URL names a commit, so it cannot change."""

    def __init__(self, url: str, name: str, commit: str) -> None:
        super().__init__(
            name, with_retries(name, lambda: hub.get_hf_file_metadata(url).size), commit
        )
        self.url = url

    def _request(self, start: int, stop: int) -> bytes:
        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with hub.get_session().stream(
            "GET", self.url, headers=build_hf_headers() | asked, follow_redirects=True, timeout=60
        ) as response:
            self._require_range(response.status_code, response.headers, range(start, stop))
            return response.raise_for_status().read()


class _HubFolder(Folder):
    """A file that is not in the cache is downloaded when it is opened, unless `in_place`."""

    def __init__(self, place: HubPlace, commit: str, in_place: bool) -> None:
        super().__init__(place.repository)
        self.commit, self.kind, self.in_place = commit, place.kind, in_place
        info = hub.repo_info(self.name, revision=commit, repo_type=self.kind)
        self.paths = [file.rfilename for file in getattr(info, "siblings", None) or ()]

    @property
    def hub_name(self) -> str:
        return self.name

    def _list(self, path: str) -> list[str]:
        return entries_under(self.paths, path)

    def _open(self, path: str) -> Blob:
        name, commit, kind = f"{self.name}/{path}", self.commit, self.kind
        local = hub.try_to_load_from_cache(self.name, path, revision=commit, repo_type=kind)
        if not isinstance(local, str):
            if self.in_place:
                url = hub.hf_hub_url(self.name, path, revision=commit, repo_type=kind)
                return Blob.of(_HubFile(url, name, commit))
            local = with_retries(name, lambda: self._download(path))
        return Blob.of(LocalFile(Path(local), name))

    def _download(self, path: str) -> str:
        try:
            return hub.hf_hub_download(self.name, path, revision=self.commit, repo_type=self.kind)
        except OSError as error:
            if error.errno not in _CACHE_FAILURES:
                raise
            raise RefoldError(
                f"{self.name}/{path}: cannot be saved in {constants.HF_HUB_CACHE} "
                f"({os.strerror(error.errno)}). Set HF_HOME to another folder, or read the model "
                f"in place as hf://{self.name}."
            ) from None


class _CachedFolder(LocalFolder):
    """A snapshot in the cache. It lists the files that were never downloaded too, if it knows."""

    def __init__(self, snapshot: Path, place: HubPlace) -> None:
        super().__init__(snapshot, place.repository)
        self.paths: list[str] = []
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self.name, revision=snapshot.name, repo_type=place.kind)
            self.paths = [file.path for file in tree]

    def _list(self, path: str) -> list[str]:
        return [*super()._list(path), *entries_under(self.paths, path)]

    def _open(self, path: str) -> Blob:
        if not os.path.lexists(self.path / path):
            raise RefoldError(
                f"{self.name}/{path}: was never downloaded, and the hub cannot be reached."
            )
        return super()._open(path)


def hub_place(url: str) -> HubPlace | None:
    """Return the place that an `hf://` URL, or an address copied from the hub's pages, names."""
    if not url.startswith((constants.HF_PROTOCOL, f"{constants.ENDPOINT}/")):
        return None
    try:
        uri = parse_hf_uri(url, constants.ENDPOINT)
    except errors.HfUriError:
        return None
    return None if uri.is_bucket else HubPlace(uri.id, uri.path_in_repo, uri.revision, uri.type)


def locate_on_hub(place: HubPlace, in_place: bool) -> Source:
    try:
        root = with_retries(
            f"{place.repository}: no such file or folder, and the hub",
            lambda: _repository(place, in_place),
            FIRST_CONTACT_ATTEMPTS,
        )
    except UnavailableError:
        raise RefoldError(
            f"{place.repository}: no such file or folder, and the hub does not have or does not "
            "allow this model.\nCheck the name. For a gated or private model, run `hf auth login`."
        ) from None
    path = place.path.strip("/")
    if not path or root.has(f"{path}/"):
        return Source(root.sub(path) if path else root)
    folder, _, file = path.rpartition("/")
    if not root.has(path):
        where = "the cached copy of " if isinstance(root, LocalFolder) else ""
        raise RefoldError(f"{place.repository}/{path}: no such file in {where}this repository.")
    return Source(root.sub(folder) if folder else root, file)


def _repository(place: HubPlace, in_place: bool) -> Folder:
    """Return the repository at the commit that its revision names now, or else as it is cached."""
    name, kind = place.repository, place.kind
    try:
        revision = hub.resolve_revision(name, revision=place.revision, repo_type=kind)
        return _HubFolder(place, revision.resolved, in_place)
    except errors.RevisionNotFoundError:
        raise RefoldError(f"{name}: has no branch, tag or commit {place.revision}.") from None
    except errors.HFValidationError:
        raise RefoldError(f"{name}: no such file or folder.") from None
    except Exception:
        if cached := _find_in_cache(place):
            return cached
        if constants.HF_HUB_OFFLINE:
            raise RefoldError(
                f"{name}: no such file or folder. It is not in the hub's cache either, and "
                "HF_HUB_OFFLINE is set."
            ) from None
        raise


def _find_in_cache(place: HubPlace) -> Folder | None:
    try:
        snapshot = hub.snapshot_download(
            place.repository,
            revision=place.revision,
            repo_type=place.kind,
            local_files_only=True,
            allow_patterns=[],  # whichever files are there
        )
    except errors.LocalEntryNotFoundError:
        return None
    folder = _CachedFolder(Path(snapshot), place)
    folder.findings.warn(f"Without the hub, only the cached files of {place.repository} are read.")
    return folder
