"""The accepted spellings of labels and splits, and the check of numeric labels against paths."""

import re
from collections.abc import Iterable

from ffkit.core.errors import InputError
from ffkit.core.records import CLASS_NAMES, FAKE, REAL

LABELS = {"real": REAL, "fake": FAKE}
CLASS_DIRECTORIES = {**LABELS, "0_real": REAL, "1_fake": FAKE}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NEUTRAL_WORDS = {
    "images",
    "image",
    "imgs",
    "img",
    "photos",
    "pictures",
    "faces",
    "face",
    "frames",
    "videos",
    "data",
    "set",
}
_DIRECTORY_WORDS = {
    **dict.fromkeys(("real", "reals"), "real"),
    **dict.fromkeys(("fake", "fakes", "deepfake", "deepfakes"), "fake"),
    **SPLIT_NAMES,
}
_CLASS_WORDS = {
    REAL: re.compile(r"(?<![a-z])(real|original|genuine|authentic|pristine)s?(?![a-z])"),
    FAKE: re.compile(r"(?<![a-z])((deep)?fake|synthesis|synthetic|manipulated|forged)s?(?![a-z])"),
}


def parse_directory_words(name: str) -> set[str]:
    """Return the classes and splits in a name such as `training_real` or `Fake Images`.

    The result is empty if the name has any other word, as `not_real` and `real_07` have.
    """
    words = set(re.findall(r"[^\W_]+", name.lower())) - _NEUTRAL_WORDS
    return {_DIRECTORY_WORDS[word] for word in words} if words <= _DIRECTORY_WORDS.keys() else set()


def is_generic_name(name: str) -> bool:
    """Whether a directory's name has only words for classes, splits and images in general."""
    return name.lower() in _NEUTRAL_WORDS or bool(parse_directory_words(name))


def check_numeric_labels(rows: Iterable[tuple[str, str, int | None]]) -> None:
    """Reject 0/1 labels that contradict the videos' paths, since some datasets use 1 for real.

    A `real/` or `fake/` directory is conclusive for its row. A word, as in `Celeb-real/`, may describe the whole
    dataset, so it counts only if all rows with that class's words contradict it.

    Args:
        rows: The location in the file, the video's path and the label of all numerically labelled rows.
    """
    conflicts: dict[int | None, str] = {}
    confirmed = set()
    for location, path, label in rows:
        parts = re.split(r"[/\\]", path.lower())
        directory_labels = {CLASS_DIRECTORIES.get(name) for name in parts[:-1]} - {None}
        word_labels = (_parse_class_words(part) for part in reversed(parts))
        implied = next((labels for labels in (directory_labels, *word_labels) if len(labels) == 1), set())
        if label in implied | directory_labels:
            confirmed.add(label)
        elif implied:
            message = (
                f"{location}: the label {label} means {CLASS_NAMES[label]}, but the video is {path}. "
                "Write real and fake in the label column."
            )
            if directory_labels:
                raise InputError(message)
            conflicts.setdefault(implied.pop(), message)
    if messages := [message for label, message in conflicts.items() if label not in confirmed]:
        raise InputError(messages[0])


def _parse_class_words(name: str) -> set[int | None]:
    return {label for label, pattern in _CLASS_WORDS.items() if pattern.search(name)}
