"""Saving over a file keeps its permissions, and cleans up after killed saves only."""

import os
import signal
import stat
import struct
import subprocess
import sys

import pytest

from fastneighbors.core.serialization import atomic_write
from fastneighbors.core.serialization.archive import save_model
from tests.serialization.test_writing import KILLED_SAVE

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file modes, groups and signals")


def save_empty_model(path):
    save_model(path, "NeighborIndex", {})


def get_permissions(path):
    status = os.stat(path)
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.fixture
def group_path(path):
    """A 0640 file whose group is not the default one."""
    save_empty_model(path)
    groups = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {path.stat().st_gid}
    if not groups:
        pytest.skip("needs a second group")
    os.chown(path, 12346 if os.geteuid() == 0 else -1, groups.pop())
    path.chmod(0o640)
    return path


def test_owner_group_and_mode_are_kept(group_path):
    expected = get_permissions(group_path)
    save_empty_model(group_path)
    assert get_permissions(group_path) == expected


def test_temporary_file_is_never_more_readable_than_the_target(group_path, monkeypatch):
    initial_modes = []
    monkeypatch.setattr(
        atomic_write, "_lock_file", lambda file: initial_modes.append(get_permissions(file.name)[2])
    )
    with atomic_write.replace_atomically(group_path) as file:
        assert get_permissions(file.name) == get_permissions(group_path)
    assert initial_modes == [0o600]


def test_group_permissions_do_not_pass_to_another_group(group_path, monkeypatch):
    def deny_chown(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", deny_chown)
    with pytest.warns(UserWarning, match="from 0640 to 0600"):
        save_empty_model(group_path)
    assert get_permissions(group_path)[2] == 0o600


def test_new_file_has_the_default_mode(path):
    save_empty_model(path)
    (reference := path.with_name("reference")).touch()
    assert get_permissions(path) == get_permissions(reference)


@pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX access control lists")
def test_access_control_list_is_kept_and_not_inherited(path):
    # (tag, permissions, id) of the owner, user 12345, the group, the mask and others
    entries = [(1, 6, -1), (2, 4, 12345), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    save_empty_model(path)
    try:
        os.setxattr(path.parent, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("needs a file system with access control lists")
    save_empty_model(path)
    assert "system.posix_acl_access" not in os.listxattr(path)
    os.removexattr(path.parent, "system.posix_acl_default")
    os.setxattr(path, "system.posix_acl_access", acl)
    save_empty_model(path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_next_save_to_the_same_path_removes_the_file_of_a_killed_save(path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_SAVE, path], timeout=120).returncode == -signal.SIGXFSZ
    )
    save_empty_model(path.with_name("other"))
    assert len(list(path.parent.glob(".*.saving"))) == 1
    save_empty_model(path)
    assert sorted(os.listdir(path.parent)) == sorted([path.name, "other"])


def test_concurrent_save_keeps_its_temporary_file(path):
    with atomic_write.replace_atomically(path) as file:
        save_empty_model(path)
        file.write(b"last")
    assert path.read_bytes() == b"last"
    assert os.listdir(path.parent) == [path.name]


def test_save_retries_if_its_file_is_removed_before_it_is_locked(path, monkeypatch):
    def save_before_locking(file):
        monkeypatch.undo()
        save_empty_model(path)
        assert not os.path.exists(file.name)

    monkeypatch.setattr(atomic_write, "_lock_file", save_before_locking)
    with atomic_write.replace_atomically(path) as file:
        file.write(b"last")
    assert path.read_bytes() == b"last"
