"""An uncompressed zip archive, laid out ahead so that threads can fill it in any order."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from refold.containers.output import OutputFile, Segment, raw
from refold.storage.folder import Folder
from refold.tensors.tensor import Tensor

ALIGNMENT = 64  # as torch aligns its storages, so that they can be mapped
_ZIP64_FROM = 0xFFFFFFFF
_SEE_ZIP64 = 0xFFFFFFFF
_VERSION, _DATE = 45, 0x21  # zip64; 1980-01-01, so that equal input gives equal bytes


@dataclass(frozen=True)
class _Member:
    name: bytes
    offset: int
    size: int

    def _common(self, crc: int, wide: bool, extra: bytes) -> bytes:
        size = _SEE_ZIP64 if wide else self.size
        fields = (_VERSION, 0, 0, 0, _DATE, crc, size, size, len(self.name), len(extra))
        return struct.pack("<5H3I2H", *fields)

    def local_header(self, crc: int) -> bytes:
        wide = self.size >= _ZIP64_FROM
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.size) if wide else b""
        padding = -(self.offset + 30 + len(self.name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
        return b"PK\x03\x04" + self._common(crc, wide, extra) + self.name + extra

    def directory_entry(self, crc: int) -> bytes:
        wide = max(self.size, self.offset) >= _ZIP64_FROM
        extra = struct.pack("<2H3Q", 1, 24, self.size, self.size, self.offset) if wide else b""
        place = struct.pack("<3H2I", 0, 0, 0, 0, _SEE_ZIP64 if wide else self.offset)
        start = b"PK\x01\x02" + struct.pack("<H", _VERSION)
        return start + self._common(crc, wide, extra) + place + self.name + extra


def write_zip(name: str, contents: Mapping[str, bytes | Tensor]) -> OutputFile:
    members, segments, end = [], [], 0
    for path, data in contents.items():
        segment = raw(0, data) if isinstance(data, bytes) else Segment(0, data)
        member = _Member(path.encode(), end, segment.size)
        start = end + len(member.local_header(0))
        members.append(member)
        segments.append(replace(segment, offset=start, crc=True))
        end = start + member.size

    def patch(folder: Folder, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        for member, crc in zip(members, crcs, strict=True):
            yield member.offset, member.local_header(crc)
        yield end, _directory(members, crcs, end)

    return OutputFile(
        name, end + len(_directory(members, [0] * len(members), end)), segments, patch
    )


def _directory(members: Sequence[_Member], crcs: Sequence[int], start: int) -> bytes:
    entries = b"".join(map(_Member.directory_entry, members, crcs))
    count, size = len(members), len(entries)
    end64 = struct.pack("<Q2H2I4Q", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
    locator = struct.pack("<IQI", 0, start + size, 1)
    few = min(count, 0xFFFF)
    end = struct.pack("<4H2IH", 0, 0, few, few, size, min(start, _SEE_ZIP64), 0)
    return entries + b"PK\x06\x06" + end64 + b"PK\x06\x07" + locator + b"PK\x05\x06" + end
