"""The members of a model file's ZIP archive, which are either copied or mapped into memory."""

import copy
import io
import math
import mmap
import os
import struct
import sys
import tokenize
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, Self

import numpy as np

from fastneighbors.core.arrays import CACHE_LINE, Array, allocate_aligned, make_chunks
from fastneighbors.core.serialization.checksum import compute_crc32
from fastneighbors.core.serialization.json_codec import ARRAY_KINDS

_READ_CHUNK_BYTES = 1 << 24
_MAX_AXIS_LENGTH = 2**40
_MIN_MAPPED_BYTES = 1 << 12  # A smaller array is copied, and is not aligned in the file.
_MAX_NPY_HEADER_BYTES = 1 << 14
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and the extra fields.
_LOCAL_SIGNATURE = b"PK\x03\x04"
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<HHH")  # The id and the length of an extra field, and the alignment.
_PADDING_FIELD_ID = 0xD935  # The id that Android's zipalign uses for the same purpose.
# The exceptions that zipfile, json, NumPy and the codecs raise for malformed input.
_PARSE_ERRORS = (
    *(zipfile.BadZipFile, struct.error, tokenize.TokenError, SyntaxError, EOFError, OSError),
    *(ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError),
)


@contextmanager
def convert_parse_errors(message: str) -> Iterator[None]:
    """Raise each of `_PARSE_ERRORS` as a ValueError that starts with `message`."""
    try:
        yield
    except _PARSE_ERRORS as error:
        raise ValueError(f"{message}: {error}") from error


def write_array(archive: zipfile.ZipFile, file: BinaryIO, index: int, array: Array) -> None:
    """Append `array` to `archive`, which writes to `file`. A large array starts on a cache line."""
    info = zipfile.ZipInfo(f"{index}.npy")  # It has a fixed date, so the same model gives the same bytes.
    if array.nbytes >= _MIN_MAPPED_BYTES:  # The length of a .npy header is a multiple of CACHE_LINE.
        header_bytes = _LOCAL_HEADER.size + len(info.filename) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
        n_zeros = -(file.tell() + header_bytes) % CACHE_LINE
        info.extra = _PADDING_FIELD.pack(_PADDING_FIELD_ID, 2 + n_zeros, CACHE_LINE) + bytes(n_zeros)
    with archive.open(info, "w", force_zip64=True) as member:
        np.lib.format.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)


class MappedFile(mmap.mmap):
    """A copy-on-write memory map. Its arrays are writable, so kernels need no read-only specialization.

    It is unmapped when the last array that views it is freed.
    """

    path: str
    _descriptor: int
    _version: tuple[int, int]  # The size and the modification time, when the checksums last held.
    _checksums: dict[tuple[int, int], int]  # By the offset and the size of each member that has been read.

    @classmethod
    def map_file(cls, file: BinaryIO) -> Self:
        version = _get_file_version(file.fileno())
        if sys.platform == "win32":
            mapping = cls(file.fileno(), 0, access=mmap.ACCESS_COPY)
        else:  # Without MAP_NORESERVE, Linux refuses a private map that is larger than the memory.
            flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
            mapping = cls(file.fileno(), 0, flags, trackfd=False)
        mapping.path = os.fsdecode(file.name)
        mapping._descriptor = os.dup(file.fileno())
        weakref.finalize(mapping, os.close, mapping._descriptor).atexit = False
        mapping._version = version
        mapping._checksums = {}
        return mapping

    def view_range(self, offset: int, n_bytes: int) -> Array:
        return np.frombuffer(self, np.uint8, n_bytes, offset)

    def watch_range(self, offset: int, n_bytes: int, checksum: int) -> None:
        """Include a verified member in `check_unchanged`."""
        self._checksums[offset, n_bytes] = checksum

    def check_unchanged(self) -> None:
        """Raise a ValueError if the file has been overwritten in place. Renaming another over it is safe."""
        version = _get_file_version(self._descriptor)
        if version == self._version:
            return
        # The size comes first, since reading past the end of a truncated file would kill the process.
        if version[0] != len(self) or any(
            compute_crc32(self.view_range(*byte_range)) != checksum
            for byte_range, checksum in self._checksums.copy().items()
        ):
            raise ValueError(
                f"{self.path} was overwritten in place after it was loaded with mmap=True. Load it again. To "
                "replace a file that is in use, call save, or rename a complete copy over it."
            )
        self._version = version


class MemberReader:
    """Reads each member of an archive at most once, so that the file size bounds the allocations."""

    def __init__(self, file: BinaryIO, is_mapped: bool) -> None:
        self._file = file
        self._file_size = os.fstat(file.fileno()).st_size
        with zipfile.ZipFile(file) as archive:
            self._unread_members = {info.filename: info for info in archive.infolist()}
        if any(info.compress_type != zipfile.ZIP_STORED for info in self._unread_members.values()):
            raise ValueError("it is compressed.")
        declared_bytes = sum(
            max(info.file_size, info.compress_size) for info in self._unread_members.values()
        )
        if declared_bytes > self._file_size:
            raise ValueError(f"it lists {declared_bytes:,} bytes, but has {self._file_size:,}.")
        # With a map, reading continues to work after `file` has been closed.
        self.mapped_file = MappedFile.map_file(file) if is_mapped else None

    def copy_reader(self) -> MemberReader:
        """Return a reader of the members that are still unread, whose reads do not count for this one."""
        duplicate = copy.copy(self)
        duplicate._unread_members = self._unread_members.copy()
        return duplicate

    def read_member(self, name: str) -> Array:
        """Return the contents of a member as uint8, after verifying its checksum."""
        if name not in self._unread_members:
            raise ValueError(f"it lacks {name}, or uses it twice.")
        info = self._unread_members.pop(name)
        local_header = self._read_range(info.header_offset, _LOCAL_HEADER.size)
        signature, name_length, extra_length = _LOCAL_HEADER.unpack(local_header.data)
        if signature != _LOCAL_SIGNATURE:
            raise ValueError(f"{name} has no ZIP header.")
        offset = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        content = self._read_range(offset, info.file_size)
        if compute_crc32(content) != info.CRC:
            raise ValueError(f"{name} does not match its CRC-32 checksum.")
        if self.mapped_file is not None:
            self.mapped_file.watch_range(offset, info.file_size, info.CRC)
        return content

    def read_array(self, index: int) -> Array:
        name = f"{index}.npy"
        content = self.read_member(name)
        header = io.BytesIO(content[:_MAX_NPY_HEADER_BYTES].data)
        if np.lib.format.read_magic(header) != (1, 0):
            raise ValueError(f"{name} is not in version 1.0 of the .npy format.")
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
        if is_fortran or dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{name} is not a C-ordered array of plain values.")
        values = content[header.tell() :]
        if math.prod(shape) * dtype.itemsize != len(values) or not all(
            0 <= size < _MAX_AXIS_LENGTH for size in shape
        ):
            raise ValueError(f"{name} claims the shape {shape}, but has {len(values):,} bytes.")
        if values.ctypes.data % CACHE_LINE or (self.mapped_file and len(values) < _MIN_MAPPED_BYTES):
            values = allocate_aligned(values.shape, np.uint8)
            values[:] = content[header.tell() :]
        return values.view(dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)

    def _read_range(self, offset: int, n_bytes: int) -> Array:
        if not 0 <= offset <= self._file_size - n_bytes:
            raise ValueError(f"it lists {n_bytes:,} bytes at {offset:,}, but has {self._file_size:,}.")
        if self.mapped_file is not None:
            return self.mapped_file.view_range(offset, n_bytes)
        content = allocate_aligned((n_bytes,), np.uint8)
        self._file.seek(offset)
        for chunk in make_chunks(n_bytes, _READ_CHUNK_BYTES):
            if self._file.readinto(content[chunk].data) != len(content[chunk]):  # type: ignore[attr-defined]
                raise EOFError("it was truncated while it was read.")
        return content


def _get_file_version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
