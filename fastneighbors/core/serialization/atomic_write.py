"""Atomic file replacement that keeps permissions and removes the temporary files of killed processes."""

import contextlib
import errno
import functools
import hashlib
import os
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastneighbors.core.user_warnings import warn_user

if sys.platform != "win32":
    import fcntl

_TEMPORARY_SUFFIX = ".saving"
_ACL_ATTRIBUTE = "system.posix_acl_access"
_WINDOWS_STALE_SECONDS = 60


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and flushed to disk."""
    target = Path(os.path.realpath(path))  # A symbolic link is kept, and points to the new file.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: the directory {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {path}: it exists, and is not a regular file.")
    status = target.stat() if target.exists() else None
    # Permissions are checked at open, so the file must be private from creation until it has the target's.
    opener = functools.partial(os.open, mode=status.st_mode & 0o600 if status else 0o666)
    # A digest, since the name itself may have the maximum length.
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}."
    _remove_stale_files(target.parent, prefix)
    while True:
        temporary_path = target.with_name(f"{prefix}{uuid.uuid4().hex}{_TEMPORARY_SUFFIX}")
        try:
            with open(temporary_path, "xb", opener=opener) as file:
                _lock_file(file)
                if not temporary_path.exists():  # A concurrent save removed it before it was locked.
                    continue
                if status:
                    _copy_permissions(target, status, file.fileno())
                yield file
                file.flush()
                os.fsync(file.fileno())
                if sys.platform == "win32":  # Windows cannot rename an open file.
                    file.close()
                os.replace(temporary_path, target)
                return
        finally:
            temporary_path.unlink(missing_ok=True)


def _lock_file(file: BinaryIO) -> None:
    """Mark `file` as in use until it is closed or its process dies."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # On a file system without locks, no save removes another's file.
            fcntl.flock(file, fcntl.LOCK_EX)


def _remove_stale_files(directory: Path, prefix: str) -> None:
    with contextlib.suppress(PermissionError):  # A directory can be writable and not readable.
        for name in os.listdir(directory):
            if name.startswith(prefix) and name.endswith(_TEMPORARY_SUFFIX):
                with contextlib.suppress(OSError):  # It is in use, already removed, or another user's.
                    _remove_unless_locked(directory / name)


def _remove_unless_locked(path: Path) -> None:
    if sys.platform == "win32":
        # Windows cannot delete an open file. The age covers the interval between closing and renaming it.
        if time.time() - path.stat().st_mtime > _WINDOWS_STALE_SECONDS:
            path.unlink()
    else:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()


def _copy_permissions(target: Path, status: os.stat_result, descriptor: int) -> None:
    """Give the open file the owner, group, access control list and mode of `target`, as far as permitted."""
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):  # These need group membership and root, respectively.
                os.fchown(descriptor, owner, group)
    has_same_group = os.fstat(descriptor).st_gid == status.st_gid
    if sys.platform == "linux":
        _set_acl(descriptor, _read_acl(target) if has_same_group else None)
    if not has_same_group:
        # Users move between "group" and "other", so both get only the permissions that both had.
        common_bits = mode & (mode >> 3) & 0o7
        mode = mode & ~0o77 | common_bits << 3 | common_bits
        if mode != stat.S_IMODE(status.st_mode):
            warn_user(
                f"Cannot keep group {status.st_gid} of {target}, so its mode changes from "
                f"{stat.S_IMODE(status.st_mode):04o} to {mode:04o}. Save as a member of that group."
            )
    os.fchmod(descriptor, mode)


def _read_acl(file: Path | int) -> bytes | None:
    try:
        return os.getxattr(file, _ACL_ATTRIBUTE)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return None


def _set_acl(descriptor: int, acl: bytes | None) -> None:
    if acl:
        os.setxattr(descriptor, _ACL_ATTRIBUTE, acl)
    elif _read_acl(descriptor):  # It is inherited from the directory.
        os.removexattr(descriptor, _ACL_ATTRIBUTE)
