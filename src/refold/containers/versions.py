"""The version number that each of refold's own formats starts with."""

from refold.basics.errors import RefoldError
from refold.containers.documents import Document


def require_version(document: Document, newest: int, file: str, what: str) -> None:
    """Call it before any other check, since a newer version may break every other rule."""
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise RefoldError(f"{file}: {what} needs a `version`, a whole number such as {newest}.")
    if version > newest:
        raise RefoldError(
            f"{file}: is {what} of version {version}, which is newer than this refold reads "
            f"(up to {newest}). Upgrade refold."
        )
