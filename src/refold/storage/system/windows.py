"""Files and processes on Windows. `posix.py` says what each function is for."""

import ctypes
import errno
import os
import re
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
_BASIC_INFO, _END_OF_FILE_INFO = 0, 6  # FILE_INFO_BY_HANDLE_CLASS
_LONGEST_NAME = 255
_ROOMY_PATH = 120  # of the 259 characters that a path without `\\?\` may have
_DEVICE = r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?"
_SPECIAL_NAME = re.compile(rf'(?is).*[\x00-\x1f<>:"|?*].*|.*[. ]|{_DEVICE}')
_RENAME_ATTEMPTS, _FIRST_WAIT = 7, 0.05  # three seconds in all
_NO_MEMORY = (0xC0000017, 0xC000012D)  # NTSTATUS
_CRASHES = {
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC00000FD: "Stack overflow",
    0xC0000135: "A DLL is missing",
    0xC0000409: "Aborted",
}


def open_descriptor(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_BINARY)


def read_some(descriptor: int, out: memoryview, offset: int) -> int:
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(out)


def write_some(descriptor: int, data: memoryview, offset: int) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


def change_time(descriptor: int, status: os.stat_result) -> int:
    """Ask the system, since `st_ctime` is when the file was created."""
    times = (ctypes.c_int64 * 5)()  # of creation, access, writing and change; the attributes
    _call(_KERNEL.GetFileInformationByHandleEx, descriptor, _BASIC_INFO, times)
    return int(times[3])


def set_size(descriptor: int, size: int) -> None:
    """Ask the system, since `os.ftruncate` writes all the zeros."""
    end = (ctypes.c_int64 * 1)(size)
    _call(_KERNEL.SetFileInformationByHandle, descriptor, _END_OF_FILE_INFO, end)


def space_taken(status: os.stat_result) -> int:
    return status.st_size


def sync(path: Path, *, forget: bool = False) -> None:
    """Flush a file, which needs the right to write. A folder cannot be, and NTFS logs its names."""
    if not path.is_dir():
        with path.open("r+b", buffering=0) as file:
            os.fsync(file.fileno())


def rename(origin: Path, target: Path) -> None:
    """Wait a little for a virus scanner or an indexer, since nothing open can be renamed."""
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PermissionError),
        stop=tenacity.stop_after_attempt(_RENAME_ATTEMPTS),
        wait=tenacity.wait_exponential(_FIRST_WAIT),
        reraise=True,
    )
    try:
        retrying(os.replace, origin, target)
    except PermissionError as error:
        cause = "another program has it open, or it is read-only"
        raise PermissionError(errno.EACCES, cause, error.filename) from error


def exchange(a: Path, b: Path) -> bool:
    return False


def remove_tree(folder: Path) -> None:
    """Remove a folder.

    A read-only file must be made writable first. The first pass has removed all links.
    """
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        for path in folder.rglob("*"):
            path.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=True)


def may_rename(path: Path) -> bool:
    return True  # only trying shows


def is_plain_name(name: str) -> bool:
    """Return whether Windows takes a name as it is.

    A name may also stand for a device, a drive or a stream, or lose its last dot.
    """
    return not _SPECIAL_NAME.fullmatch(name)


def exceeded_name_limit(folder: Path, name: str) -> str | None:
    length = len(name.encode("utf-16-le", "surrogatepass")) // 2
    return f"{_LONGEST_NAME} characters" if length > _LONGEST_NAME else None


def with_room_below(path: Path) -> Path:
    text = str(path)
    if len(text) <= _ROOMY_PATH or text.startswith("\\\\?\\"):
        return path
    return Path("\\\\?\\" + (f"UNC{text[1:]}" if text.startswith("\\\\") else text))


def path_in_url(text: str) -> str:
    return re.sub(r"^/(?=[A-Za-z]:)", "", text)


def is_closed_pipe(error: OSError) -> bool:
    return error.errno in (errno.EPIPE, errno.EINVAL)


def ran_out_of_memory(status: int) -> bool:
    return status in _NO_MEMORY


def crash_name(status: int) -> str | None:
    return _CRASHES.get(status, f"0x{status:X}") if status >= 0xC0000000 else None


def _call(
    function: "ctypes._NamedFuncPointer",
    descriptor: int,
    kind: int,
    info: "ctypes.Array[ctypes.c_int64]",
) -> None:
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
    if not function(handle, kind, info, ctypes.sizeof(info)):
        raise ctypes.WinError(ctypes.get_last_error())
