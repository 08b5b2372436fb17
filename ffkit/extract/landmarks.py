"""Adds dense landmarks to faces that are already cropped."""

import numpy as np
from msgspec.structs import replace

from ffkit.core.errors import InputError
from ffkit.faces.alignment.crops import PRESETS
from ffkit.faces.alignment.mesh import FaceMesh, load_mesh_model
from ffkit.landmarks import MESH_POINTS
from ffkit.store import Settings, Store, VideoFaces
from ffkit.store.writer import StoreWriter, open_for_writing
from ffkit.system.files import StrPath, expand_user_path


def add_landmarks(store: StrPath) -> Store:
    """Add MediaPipe's face mesh to each face of a store, without reading videos or rewriting pixels.

    Args:
        store: The store's directory. Faces that are extracted into it later also get the mesh.

    Returns:
        The store, which `FaceDataset` can now open with `landmarks=True`.
    """
    settings = Store(store).settings
    mesh = load_face_mesh(settings)
    with open_for_writing(expand_user_path(store), settings) as writer:
        writer.commit(origin=replace(writer.catalogue.origin, landmarks=True))
        add_missing_meshes(writer, mesh)
    return Store(store)


def load_face_mesh(settings: Settings) -> FaceMesh:
    preset = PRESETS.get(settings.crop)
    if preset and not preset.shows_whole_face and not settings.aligned_by_mesh:
        raise InputError(
            f"The crop {settings.crop!r} shows too little of the face for landmarks to be added later. "
            "Extract into a new store, with `landmarks=True`."
        )
    return FaceMesh(load_mesh_model())


def add_missing_meshes(store: StoreWriter, mesh: FaceMesh) -> None:
    shards = store.catalogue.open_shards(store.directory)
    store.add_column("mesh", lambda video: _compute_meshes(shards.read(video), mesh))


def add_mesh_column(faces: VideoFaces, mesh: FaceMesh | None) -> VideoFaces:
    if mesh and len(faces.rows) and "mesh" not in faces.columns:
        faces.columns = {**faces.columns, "mesh": _compute_meshes(faces, mesh)}
    return faces


def _compute_meshes(faces: VideoFaces, mesh: FaceMesh) -> np.ndarray:
    """An imported crop without a detected face gets NaN."""
    meshes = np.full((len(faces.rows), MESH_POINTS, 2), np.nan, np.float32)
    for index, (image, row) in enumerate(zip(faces.images, faces.rows, strict=True)):
        if np.isfinite(row["landmarks"]).all():
            meshes[index] = mesh.fit_crop(image, row["landmarks"], row["affine"])
    return meshes
