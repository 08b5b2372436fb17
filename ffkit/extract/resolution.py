"""Resolves the settings that a caller requests into those that a store records, and loads their models."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ffkit.core.records import DEEPFAKEBENCH, VideoRecord
from ffkit.faces.alignment.mesh import FaceMesh
from ffkit.faces.detection.devices import load_graph
from ffkit.faces.detection.network import Graph
from ffkit.store import Settings
from ffkit.store.catalogue import load_head

from .landmarks import load_face_mesh
from .settings import (
    get_store_settings,
    resolve_face_detector,
    resolve_settings,
    should_import_as_crops,
    validate_settings,
)


class ResolvedSettings(NamedTuple):
    """The settings that the store records, with the face detector and face mesh that they require."""

    recorded: Settings
    graph: Graph | None
    mesh: FaceMesh | None


@dataclass(frozen=True)
class RequestedSettings:
    """A caller's options. They may be None, contain `auto`, or name a face detector without its SHA-256."""

    options: Settings | None
    landmarks: bool

    def resolve(self, directory: Path, videos: Sequence[VideoRecord], *, main_face: bool) -> ResolvedSettings:
        """Resolve for extracting `videos` into `directory`. An existing store keeps its earlier decisions."""
        options = validate_settings(self.options or get_store_settings(directory, videos))
        options = replace(options, precropped=should_import_as_crops(videos, options.crop))
        options = resolve_settings(options, directory, main_face=main_face, landmarks=self.landmarks)
        mesh = load_mesh_if_required(directory, options, self.landmarks)
        if options.precropped and options.crop == DEEPFAKEBENCH:  # its crops come with landmarks
            return ResolvedSettings(replace(options, detector="", detector_sha256=""), None, mesh)
        recorded, model = resolve_face_detector(options, directory)
        return ResolvedSettings(recorded, load_graph(model), mesh)


def load_mesh_if_required(directory: Path, settings: Settings, landmarks: bool) -> FaceMesh | None:
    head = load_head(directory)
    is_required = landmarks or settings.aligned_by_mesh or (head and head.origin.landmarks)
    return load_face_mesh(settings) if is_required else None
