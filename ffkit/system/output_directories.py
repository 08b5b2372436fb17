"""Locking an output directory, which must not contain a user's files."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from ffkit.core.errors import FfkitError, InputError

from .files import TEMPORARY_SUFFIX, translate_write_errors

logger = logging.getLogger(__name__)

# The errors of file systems that do not support `flock`, such as cluster storage.
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def lock_output_directory(
    directory: Path,
    *markers: str,
    check: Callable[[], object] = lambda: None,
    lock: str = ".ffkit-lock",
    wait: bool = False,
    temporary_subdirectory: str | None = ".",
) -> Iterator[None]:
    """Lock a `directory` that is new, empty or created by ffkit, and remove the temporary files of a killed process.

    Args:
        markers: Glob patterns. A match of any shows that ffkit created the directory.
        check: Raises if the existing output must not be resumed or replaced.
        lock: The lock file's path within the directory.
        wait: Wait for a process that holds the lock, instead of raising.
        temporary_subdirectory: The subdirectory whose temporary files only the lock holder writes, if any.
    """
    _check_no_foreign_files(directory, markers)
    check()  # before a lock file is created among another program's files
    with hold_lock(directory / lock, wait=wait):
        check()  # another process may have written since the first check
        for stale_file in (
            (directory / temporary_subdirectory).rglob(f".*{TEMPORARY_SUFFIX}")
            if temporary_subdirectory
            else ()
        ):
            stale_file.unlink()
        yield


def _check_no_foreign_files(directory: Path, markers: tuple[str, ...]) -> None:
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Pass a new or empty directory.")
    foreign_name = next((path.name for path in directory.glob("[!.]*") if path.name != "lost+found"), None)
    if foreign_name and not any(path for marker in markers for path in directory.glob(marker)):
        raise InputError(
            f"{directory} contains other files, such as {foreign_name}. Pass a new or empty directory."
        )


@contextmanager
def hold_lock(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold the lock file `path`. If another process holds it, block if `wait`, and otherwise raise."""
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    with translate_write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _acquire_lock(lock, wait)
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            _acquire_lock(lock := SoftFileLock(f"{path}.held"), wait)
    try:
        yield
    finally:
        lock.release()


def _acquire_lock(lock: BaseFileLock, wait: bool) -> None:
    try:
        lock.acquire(timeout=1 if wait else 0)
    except Timeout:
        if not wait:
            raise FfkitError(
                f"Another process is writing to this directory, and holds {lock.lock_file}. "
                "Wait for it, or pass another directory."
            ) from None
        logger.info("Waiting for another process, which holds %s.", lock.lock_file)
        lock.acquire()
