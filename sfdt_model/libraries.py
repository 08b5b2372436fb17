"""The optional libraries and their installation."""

from importlib.util import find_spec

TRAINING_LIBRARIES = ("torch", "safetensors", "tensorboard")


def can_train() -> bool:
    return all(map(find_spec, TRAINING_LIBRARIES))


def get_install_instruction(extra: str) -> str:
    """Return the command that installs `extra`. It uses a path, because ffkit is not published on PyPI."""
    return f'In ffkit\'s clone, run: pip install -e ".[{extra}]"'
