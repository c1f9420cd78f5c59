"""A plain web server, which may not list its folders and may not honour ranges."""

import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.storage.remote import UNVERSIONED, RemoteFile, public_name
from refold.storage.retrying import ATTEMPTS, FIRST_CONTACT_ATTEMPTS, UnavailableError, with_retries

Info = dict[str, Any]
_VALIDATORS = ("ETag", "Last-Modified")  # the better one first


def _validators(headers: Mapping[str, str]) -> dict[str, str]:
    return {key: headers[key].removeprefix("W/") for key in _VALIDATORS if headers.get(key)}


class _HttpFile(RemoteFile):
    def __init__(self, filesystem: Any, url: str, name: str, info: Info) -> None:
        self.filesystem, self.url, self.validators = filesystem, url, _validators(info)
        super().__init__(name, info.get("size"), next(iter(self.validators.values()), None))

    def _request(self, start: int, stop: int) -> bytes:
        async def check(response: aiohttp.ClientResponse) -> None:
            now = _validators(response.headers) if response.ok else {}
            shared = next((key for key in self.validators if key in now), None)
            try:
                if shared and now[shared] != self.validators[shared]:
                    raise self._change_error()
                self._require_range(response.status, response.headers, range(start, stop))
            except Exception:
                response.close()
                raise

        options = {"raise_for_status": check, "headers": {"Accept-Encoding": "identity"}}
        return bytes(self.filesystem.cat_file(self.url, start=start, end=stop, **options))


class _HttpFolder(Folder):
    """Where the server has no index page, the folder holds the files that have been asked for."""

    def __init__(self, root: str, query: str) -> None:
        super().__init__(public_name(root))
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        settings = {"timeout": timeout, "trust_env": True}
        self.filesystem = HTTPFileSystem(
            encoded=True, client_kwargs=settings, skip_instance_cache=True
        )
        self.root, self.query = root.rstrip("/"), query
        self._answers: dict[str, Info | UnavailableError] = {}
        self._pages: dict[str, list[str]] = {}
        self._found: set[str] = set()

    def answer(self, path: str, attempts: int = ATTEMPTS) -> Info | UnavailableError:
        """Return what the server says about a file."""
        if path not in self._answers:
            name, url = f"{self.name}/{path}", self._url(path)
            try:
                info = with_retries(name, lambda: self.filesystem.info(url), attempts)
                self._answers[path] = info
            except UnavailableError as refusal:
                self._answers[path] = refusal
        return self._answers[path]

    def has(self, path: str) -> bool:
        if path.endswith("/"):
            return super().has(path)
        if path not in self._found and self._exists(self.confined(path)):
            self._found.add(path)
            self._listings.clear()
        return path in self._found

    @property
    def lists_everything(self) -> bool:
        return bool(self._index_links(""))

    def _exists(self, path: str) -> bool:
        answer = self.answer(path)
        if isinstance(answer, UnavailableError):
            return answer.status in (401, 403) and self._tells_forbidden_from_missing
        # Some servers answer every name with a page.
        return answer.get("mimetype") != "text/html" or path in self._index_links("")

    @cached_property
    def _tells_forbidden_from_missing(self) -> bool:
        """False for a bucket that may not be listed, which calls each absent file "forbidden"."""
        answer = self.answer(secrets.token_hex(8))
        return not isinstance(answer, UnavailableError) or answer.status == 404

    def _list(self, path: str) -> list[str]:
        found = (name.rpartition("/") for name in self._found)
        return list({*self._index_links(path), *(name for at, _, name in found if at == path)})

    def _index_links(self, path: str) -> list[str]:
        """Return what the server's own index page links to, if it has one."""
        if path not in self._pages:
            page = f"{self.root}/{quote(path)}".rstrip("/") + "/"
            try:
                links = with_retries(self.name, lambda: self.filesystem.ls(page, False))
            except UnavailableError:
                links = []
            names = (unquote(link.removeprefix(page)) for link in links if link.startswith(page))
            self._pages[path] = [n for n in names if n and not set("/?#") & set(n.rstrip("/"))]
        return self._pages[path]

    def open(self, path: str) -> Blob:
        if isinstance(answer := self.answer(self.confined(path)), UnavailableError):
            raise answer
        return super().open(path)

    def _open(self, path: str) -> Blob:
        info = self.answer(path)
        assert isinstance(info, dict)
        file = _HttpFile(self.filesystem, self._url(path), f"{self.name}/{path}", info)
        if file.version is None:
            self.findings.warn(UNVERSIONED.format(self.name))
        return Blob.of(file)

    def _above(self) -> Folder | None:
        above = self.root.rpartition("/")[0]
        return _HttpFolder(above, self.query) if urlsplit(self.root).path else None

    def _url(self, path: str) -> str:
        return f"{self.root}/{quote(path)}{self.query and '?'}{self.query}"


def locate_on_server(url: str) -> Source:
    parts = urlsplit(url)
    whole = f"{parts.scheme}://{parts.netloc}{quote(parts.path, safe='/%@:+,=')}"
    parent, _, last = whole.rpartition("/")
    if not last or not parts.path:
        folder = _HttpFolder(whole, parts.query)
        answer = folder.answer("", FIRST_CONTACT_ATTEMPTS)
        return Source(folder, refusal=answer if isinstance(answer, UnavailableError) else None)
    above, file = _HttpFolder(parent, parts.query), unquote(last)
    answer = above.answer(file, FIRST_CONTACT_ATTEMPTS)
    if isinstance(answer, UnavailableError):  # as it is of a folder that has no index page
        return Source(_HttpFolder(whole, parts.query), refusal=answer)
    return Source(above, file) if above.has(file) else Source(_HttpFolder(whole, parts.query))
