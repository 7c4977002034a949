"""Writes files and folders so that a reader, or a restart after a kill, never sees half of one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path, *, cache: bool = False) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which replaces `path` if the block succeeds.

    The result is on the disk when the block ends. With `cache`, it is a file that several
    processes may write at once, and that is not worth waiting for the disk.
    """
    unique = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    temporary = unique if cache else partial(path)
    try:
        delete(temporary)  # a killed writer may have left it
        yield temporary
        if cache:
            temporary.replace(path)
        else:
            sync_tree(temporary)
            publish(path)
    finally:
        delete(temporary)


def partial(path: Path) -> Path:
    """Returns the hidden name under which `path` is written."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Renames `partial(path)` to `path`, and then deletes what was there."""
    old = partial(path.with_name(f"{path.name}.old"))
    if partial(path).is_dir() and path.exists():  # a rename cannot replace a folder
        delete(old)
        path.rename(old)
    partial(path).replace(path)
    sync(path.parent)
    delete(old)


def delete(path: Path) -> None:
    """Deletes a file, a link or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        # On NFS a folder cannot go while a reader has a file open. The next start tries again.
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def sync_tree(path: Path) -> None:
    """Returns once a file, or a folder with all that it holds, is on the disk."""
    for each in (*path.rglob("*"), path):
        sync(each)


def sync(path: Path) -> None:
    """Returns once a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
