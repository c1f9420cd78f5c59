"""A repository on the Hugging Face hub. A file is downloaded when it is first opened."""

from pathlib import Path

from refold.errors import RefoldError
from refold.storage.blob import Blob
from refold.storage.folder import Folder, entries_under
from refold.storage.local import LocalFile


class HubFolder(Folder):
    def __init__(self, repository: str) -> None:
        import huggingface_hub

        super().__init__(repository)
        try:
            info = huggingface_hub.model_info(repository)
        except Exception as error:
            raise RefoldError(
                f"{repository}: no such file or folder, and the hub has no such model for you "
                f"({type(error).__name__}). Check the name; for a gated model, run `hf auth login`."
            ) from error
        self.revision = info.sha
        self.paths = [sibling.rfilename for sibling in info.siblings or ()]

    def _list(self, path: str) -> list[str]:
        return entries_under(self.paths, path)

    def _open(self, path: str) -> Blob:
        import huggingface_hub

        try:
            local = huggingface_hub.hf_hub_download(self.name, path, revision=self.revision)
        except Exception as error:
            raise RefoldError(
                f"{self.name}: could not download {path} ({type(error).__name__})."
            ) from error
        return Blob.of(LocalFile(Path(local), f"{self.name}/{path}"))
