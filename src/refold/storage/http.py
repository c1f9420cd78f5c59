"""A plain web server, which may not list its folders and may not honour ranges."""

from itertools import takewhile
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from refold.errors import RefoldError
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.storage.remote import RemoteFile, UnavailableError, public_name, with_retries

# Asked for by name where there is no listing. An index then names the shards.
_USUAL_FILES = (
    *("config.json", "generation_config.json", "params.json", "adapter_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("vocab.json", "merges.txt", "added_tokens.json", "chat_template.jinja"),
)
_CHECKPOINT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".nemo", ".json")


class _HttpFile(RemoteFile):
    def __init__(self, filesystem: Any, url: str, name: str, info: dict[str, Any]) -> None:
        super().__init__(filesystem, url, name, info)
        self.tag = info.get("ETag", "").removeprefix("W/")

    def _request(self, start: int, stop: int) -> bytes:
        async def check(response: aiohttp.ClientResponse) -> None:
            """Runs before the body is read, which could be the whole file."""
            if response.status == 200 and stop - start < self.size:
                response.close()
                raise RefoldError(
                    f"{self.name}: the server ignores range requests, so it cannot be read in "
                    "place. Download it first."
                )
            tag = response.headers.get("ETag", self.tag).removeprefix("W/")
            if response.ok and self.tag and tag != self.tag:
                raise RefoldError(
                    f"{self.name}: changed while it was being read. Run the job again."
                )

        options = {"raise_for_status": check, "headers": {"Accept-Encoding": "identity"}}
        return bytes(self.filesystem.cat_file(self.path, start=start, end=stop, **options))


class _HttpFolder(Folder):
    def __init__(self, root: str, query: str) -> None:
        super().__init__(public_name(root))
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        settings = {"timeout": timeout, "trust_env": True}
        self.filesystem = HTTPFileSystem(
            encoded=True, client_kwargs=settings, skip_instance_cache=True
        )
        self.root, self.query = root.rstrip("/"), f"?{query}" if query else ""
        self._infos: dict[str, dict[str, Any] | None] = {}

    def info(self, path: str) -> dict[str, Any]:
        if not (info := self._infos.get(path)):
            url = self._url(path)
            info = self._infos[path] = with_retries(
                f"{self.name}/{path}", lambda: self.filesystem.info(url)
            )
        return info

    def has(self, path: str) -> bool:
        if path.endswith("/"):
            return super().has(path)
        if path not in self._infos:
            try:
                # Some servers answer every name with a page.
                if _is_page(self.info(self.confined(path))) and path not in self._linked(""):
                    self._infos[path] = None
            except UnavailableError:
                self._infos[path] = None
        return self._infos.get(path) is not None

    def _list(self, path: str) -> list[str]:
        if (linked := self._linked(path)) or path:
            return linked
        ranks = (f"consolidated.{rank:02d}.pth" for rank in range(100))
        found = [name for name in self._infos if "/" not in name and self._infos[name]]
        return list({*found, *filter(self.has, _USUAL_FILES), *takewhile(self.has, ranks)})

    def _linked(self, path: str) -> list[str]:
        """What the server's own index page links to, if it has one."""
        page = f"{self.root}/{quote(path)}".rstrip("/") + "/"
        try:
            links = with_retries(self.name, lambda: self.filesystem.ls(page, detail=False))
        except UnavailableError:
            return []
        names = (unquote(link.removeprefix(page)) for link in links if link.startswith(page))
        return [name for name in names if name and not set("/?#") & set(name.rstrip("/"))]

    def _open(self, path: str) -> Blob:
        name = f"{self.name}/{path}"
        return Blob.of(_HttpFile(self.filesystem, self._url(path), name, self.info(path)))

    def _url(self, path: str) -> str:
        return f"{self.root}/{quote(path)}{self.query}"


def _is_page(info: dict[str, Any]) -> bool:
    return info.get("mimetype") == "text/html"


def locate_http(url: str) -> Source:
    parts = urlsplit(url)
    whole = f"{parts.scheme}://{parts.netloc}{quote(parts.path, safe='/%@:+,=')}"
    parent, _, last = whole.rpartition("/")
    if last and parts.path:
        folder, file = _HttpFolder(parent, parts.query), unquote(last)
        if file.endswith(_CHECKPOINT_SUFFIXES):
            folder.info(file)  # a refusal should say why
        if folder.has(file):
            return Source(folder, file)
    return Source(_HttpFolder(whole, parts.query))
