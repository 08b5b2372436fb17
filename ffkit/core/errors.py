"""The exceptions that ffkit raises deliberately. Each message states the cause and the remedy.

Messages and log lines name a setting as Python and pipelines do, in backticks: `scheme`, `device="cpu"`,
`prune=True`. The CLI replaces these with the flags of the running command, where it has them.
"""

from collections.abc import Collection


class FfkitError(Exception):
    """The operation failed."""

    exit_status = 1


class InputError(FfkitError, ValueError):
    """An option, a directory or a file is invalid."""

    exit_status = 2


class DamagedStoreError(FfkitError):
    """A shard is missing, truncated, or does not match its checksums."""


class InternalError(FfkitError):
    """A failure that the input did not cause: a bug in ffkit, or a broken installation."""


class UnreadableVideoError(InputError):
    """A video yields no frame. Extraction records this, and continues with the other videos."""

    def __init__(self, path: object, reason: str):
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.args[0]}: {self.reason}."


def check_choice(parameter: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError`, naming `parameter`, unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"Unknown {parameter} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, or its type's name if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
