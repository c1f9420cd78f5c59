"""Tar archives, plain or gzip, as folders whose files are read in place.

The standard library decodes each header. Its archive reader is not used, since it trusts the sizes
of extended headers.
"""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers import tar_gzip
from refold.containers.documents import refuse_impostor
from refold.containers.output import OutputFile, nest_files, plain_file
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source

PATH_BYTES = 1024
EXTENDED_HEADER_BYTES = 2**16
_BLOCK = tarfile.BLOCKSIZE
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENDED = (*_LONG_FIELDS, tarfile.XHDTYPE, tarfile.XGLTYPE)


def looks_like_tar(blob: Blob) -> bool:
    start = blob.head(_BLOCK)
    if start.startswith(tar_gzip.MAGIC):
        start = tar_gzip.unpacked_head(blob, _BLOCK)
    return _header(start) is not None


def unpacked_folder(source: Source) -> Folder:
    """Return the archive that a source names, or else its folder. Call it through `source.once`."""
    blob = source.folder.open(source.file) if source.file else None
    if blob and (blob.name.endswith(".nemo") or looks_like_tar(blob)):
        return TarFolder(blob)
    return source.folder


class TarFolder(Folder):
    """As in `tar`, a later member replaces an earlier one of the same name."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob.name)
        if not looks_like_tar(blob):
            refuse_impostor(blob)
            raise RefoldError(f"{blob.name}: not a tar archive, or a damaged one.")
        if blob.head(len(tar_gzip.MAGIC)) == tar_gzip.MAGIC:
            blob = Blob.of(tar_gzip.Gunzipped(blob))
        self._files: dict[str, Blob] = {}
        self._entries: dict[str, set[str]] = {}
        for member, data in _members(blob):
            if not member.isdir():
                self._add(member, data)

    def _add(self, member: tarfile.TarInfo, data: Blob) -> None:
        if len(member.name) > PATH_BYTES or member.name.count("/") > limits.NESTING:
            raise RefoldError(f"{self.name}: the path {member.name[:80]!r} is too long.")
        path = self.confined(member.name)
        if member.islnk() and (original := self._files.get(self.confined(member.linkname))):
            data = original
        elif member.issparse() or not member.isreg():
            raise RefoldError(
                f"{self.name}: {path} is a link or a special file, which refold does not follow. "
                "Pack the archive again with `tar --dereference`, and without --sparse."
            )
        self._files[path] = replace(data, name=f"{self.name}/{path}")
        parts = path.split("/")
        for depth, part in enumerate(parts):
            entry = part if depth == len(parts) - 1 else f"{part}/"
            self._entries.setdefault("/".join(parts[:depth]), set()).add(entry)

    def _list(self, path: str) -> list[str]:
        return list(self._entries.get(path, ()))

    def _open(self, path: str) -> Blob:
        if path not in self._files:
            raise RefoldError(f"{self.name}: {path} is a folder, and should be a file.")
        return self._files[path]


def _header(block: bytes) -> tarfile.TarInfo | None:
    try:
        return tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.HeaderError:
        return None


def _members(blob: Blob) -> Iterator[tuple[tarfile.TarInfo, Blob]]:
    position = 0
    fields: dict[str, str] = {}
    for _ in range(limits.TENSORS):
        block = blob.read(position, _BLOCK)
        if not any(block):
            return
        member = _header(block)
        if member is None or (member.type in _EXTENDED and member.size > EXTENDED_HEADER_BYTES):
            raise _damage_error(blob)
        if member.type not in _EXTENDED:
            member.name = fields.get("path", member.name)
            member.linkname = fields.get("linkpath", member.linkname)
            member.size = _number(fields["size"], blob) if "size" in fields else member.size
            if any(key.startswith("GNU.sparse") for key in fields):
                member.type = tarfile.GNUTYPE_SPARSE
        data = blob.part(position + _BLOCK, 0 if member.isdir() or member.islnk() else member.size)
        position += _BLOCK + _pad_to_block(data.size)
        if member.type in _LONG_FIELDS:
            fields[_LONG_FIELDS[member.type]] = data.read().rstrip(b"\0").decode(errors="replace")
        elif member.type == tarfile.XHDTYPE:
            fields = dict(_pax_fields(data))
        elif member.type != tarfile.XGLTYPE:
            yield member, data
            fields = {}
    raise RefoldError(f"{blob.name}: over the limit of {limits.TENSORS:,} members.")


def _pax_fields(data: Blob) -> Iterator[tuple[str, str]]:
    """Yield the fields of a pax header, whose records are `LENGTH KEY=VALUE` and a newline."""
    rest = data.read()
    while rest:
        digits = rest[:8].partition(b" ")[0]
        length = _number(digits.decode(errors="replace"), data)
        if length <= len(digits):
            raise _damage_error(data)
        key, _, value = rest[len(digits) + 1 : length - 1].decode(errors="replace").partition("=")
        yield key, value
        rest = rest[length:]


def _number(text: str, blob: Blob) -> int:
    if not (text.isdecimal() and len(text) < 20):
        raise _damage_error(blob)
    return int(text)


def _damage_error(blob: Blob) -> RefoldError:
    return RefoldError(f"{blob.name}: a damaged tar archive. Download or copy it again.")


def _pad_to_block(size: int, block: int = _BLOCK) -> int:
    return size + -size % block


def write_tar(name: str, files: Sequence[OutputFile]) -> OutputFile:
    """Return a plain archive of `./` and these files.

    With no dates, equal input gives equal bytes.
    """
    pieces: list[tuple[int, OutputFile]] = []
    end = 0

    def add_header(path: str, size: int | None = None) -> None:
        nonlocal end
        member = tarfile.TarInfo(f"./{path}")
        if size is None:
            member.type, member.mode = tarfile.DIRTYPE, 0o755
        else:
            member.size = size
        header = plain_file(path, member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        pieces.append((end, header))
        end += header.size

    for parent in sorted({"", *(file.name.rpartition("/")[0] for file in files)}):
        add_header(parent)
    for file in files:
        add_header(file.name, file.size)
        pieces.append((end, file))
        end += _pad_to_block(file.size)
    return nest_files(name, _pad_to_block(end + 2 * _BLOCK, tarfile.RECORDSIZE), pieces)
