"""Locating the weights of a face detector: local files, the package index, and insightface packs."""

import hashlib
import logging
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from ffkit.core.errors import FfkitError, InputError
from ffkit.core.face_detectors import BUILT_IN, TRUNCATING, YUNET, YUNET_SHA256
from ffkit.system import downloads
from ffkit.system.files import expand_user_path

from . import builtin
from .network import import_onnxruntime

logger = logging.getLogger(__name__)

YUNET_REPOSITORY, YUNET_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
INSIGHTFACE_PACKS = ("buffalo_l", "buffalo_m", "buffalo_s", "buffalo_sc", "antelopev2")
MAX_MODEL_BYTES = 256 << 20


@dataclass(frozen=True)
class Model:
    """A face detector's weights. They are sent with a job, so workers and nodes require no local files."""

    name: str
    content: bytes = field(default=b"", repr=False)
    """The ONNX file, or the built-in YuNet's raw weights. Empty for the truncating runtime."""
    source_path: Path | None = None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest() if self.content else ""


def find_model(name: str = YUNET) -> Model:
    """Read a face detector's weights, downloading them if necessary.

    `YUNET` is the ONNX file if that is on this machine, and otherwise the built-in weights. Only local files select
    between the two, so a failed request raises `DownloadError` and never changes the result.

    Args:
        name: A face detector's name, or the path of an ONNX file.

    Returns:
        The weights, with the name and the SHA-256 that a store records.
    """
    if name == TRUNCATING:
        builtin.load_library()  # fail here, not in each worker
        return Model(BUILT_IN)
    if name == YUNET and (path := _find_local_yunet()):
        return _read_model(YUNET, path)
    if name in (YUNET, BUILT_IN):
        return Model(BUILT_IN, builtin.load_weights())
    if name in INSIGHTFACE_PACKS:
        logger.info("insightface's weights are for non-commercial research only.")
        return _read_model(name, _fetch_insightface_file(name))
    path = (
        expand_user_path(name)
        if expand_user_path(name).is_file()
        else downloads.find_in_models_directory(name)
    )
    if path is None:
        names = ", ".join((YUNET, BUILT_IN, *INSIGHTFACE_PACKS))
        raise InputError(
            f"Unknown face detector {name!r}. Pass an existing SCRFD .onnx file, or one of: {names}."
        )
    model = _read_model(str(path.resolve()), path)
    return replace(model, name=YUNET) if model.sha256 == YUNET_SHA256 else model


def fetch_yunet_onnx() -> Path:
    """Return YuNet's ONNX file, downloading it from the Hugging Face hub unless it is on this machine."""
    try:
        return _find_local_yunet() or downloads.fetch_hub_file(YUNET_REPOSITORY, [YUNET_FILE], YUNET_SHA256)
    except downloads.DownloadError as error:
        remedy = "Download it on another machine, and set $FFKIT_MODELS to its directory."
        raise error.add_remedy(f"{YUNET_FILE} from huggingface.co/{YUNET_REPOSITORY}", remedy) from None


def _find_local_yunet() -> Path | None:
    path = downloads.find_in_models_directory(YUNET_FILE) or downloads.find_cached_hub_file(
        YUNET_REPOSITORY, [YUNET_FILE]
    )
    return path and downloads.check_sha256(path, YUNET_SHA256)


def _fetch_insightface_file(pack: str) -> Path:
    home = expand_user_path("~/.insightface")
    directories = [Path(root, pack) for root in (os.environ.get("FFKIT_MODELS"), home / "models") if root]

    def find_file() -> Path | None:
        files = (file for directory in directories for file in sorted(directory.rglob("*.onnx")))
        return next((file for file in files if file.name.startswith(("det_", "scrfd"))), None)

    if not find_file():
        if not find_spec("insightface"):
            raise InputError(
                f"{directories[-1]} has no face detector. Run `pip install insightface` to download it."
            )
        try:
            import_onnxruntime()  # insightface would import it with telemetry enabled
            with redirect_stdout(sys.stderr):
                from insightface.utils import ensure_available

                ensure_available("models", pack, root=str(home))
        except Exception as error:
            raise FfkitError(
                f"insightface cannot download {pack} ({error}). Unpack it into {directories[-1]}."
            ) from error
    if path := find_file():
        return path
    raise InputError(
        f"{directories[-1]} has no det_*.onnx or scrfd*.onnx. Delete it to download the pack again."
    )


def _read_model(name: str, path: Path) -> Model:
    if not 0 < (size_bytes := path.stat().st_size) <= MAX_MODEL_BYTES:
        raise InputError(
            f"{path} is not a face detector: it has {size_bytes:,} bytes, expected 1 to {MAX_MODEL_BYTES:,}."
        )
    return Model(name, path.read_bytes(), path)
