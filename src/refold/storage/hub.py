"""A repository on the Hugging Face hub. A file is downloaded when it is first opened."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.constants import HF_HUB_OFFLINE

from refold.errors import RefoldError
from refold.storage.blob import Blob
from refold.storage.folder import Folder, entries_under
from refold.storage.local import LocalFile, LocalFolder
from refold.storage.remote import UnavailableError, locate_url, with_retries


class _HubFolder(Folder):
    def __init__(self, repository: str, headers_only: bool) -> None:
        super().__init__(repository)
        info = huggingface_hub.model_info(repository)
        self.revision, self.headers_only = info.sha, headers_only
        self.paths = [sibling.rfilename for sibling in info.siblings or ()]
        self._in_place: Folder | None = None

    def _list(self, path: str) -> list[str]:
        return entries_under(self.paths, path)

    def _open(self, path: str) -> Blob:
        name = f"{self.name}/{path}"
        local = huggingface_hub.try_to_load_from_cache(self.name, path, revision=self.revision)
        if not isinstance(local, str):
            if self.headers_only:
                self._in_place = self._in_place or locate_url(f"hf://{self.name}").folder
                return self._in_place.open(path)
            local = with_retries(
                name,
                lambda: huggingface_hub.hf_hub_download(self.name, path, revision=self.revision),
            )
        return Blob.of(LocalFile(Path(local), name))


def hub_folder(repository: str, headers_only: bool) -> Folder:
    """With `headers_only`, files that are not in the cache are read in place."""
    if HF_HUB_OFFLINE:
        config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
        if not isinstance(config, str):
            raise RefoldError(f"{repository}: no such file or folder, and the hub is set offline.")
        return LocalFolder(Path(config).parent)
    try:
        return with_retries("the hub", lambda: _HubFolder(repository, headers_only))
    except UnavailableError:
        raise RefoldError(
            f"{repository}: no such file or folder, and the hub does not have or does not allow "
            "this model.\nCheck the name. For a gated or private model, run `hf auth login`."
        ) from None
