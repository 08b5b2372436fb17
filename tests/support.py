"""Shared test helpers."""

import importlib
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from ffkit.cli import main

SHARED = Path(__file__).resolve().parents[2] / "shared"
CLIPS = SHARED / "data/faces"

# In CI a missing directory must fail, not skip.
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir() and not os.environ.get("CI"), reason="needs the clips, lists and models in ../shared"
)


def require_module(module):
    """Import an optional library. Without it a test skips, except in CI."""
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs {module}: {error}", allow_module_level=True)


def run_ffkit(*arguments, status=0):
    """Run the CLI in this process, and check its exit status."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
