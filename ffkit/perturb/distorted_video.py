"""Media whose whole frames are perturbed as they are read."""

from collections.abc import Iterable, Iterator

from ffkit.media import Frame, Media

from .compression import recompress_frames
from .patch import Patch
from .variants import COMPRESSION, validate_variants


class DistortedMedia(Media):
    """Applies `steps`, pairs of kind and level, in order. `video_id` seeds the random ones."""

    def __init__(self, media: Media, steps: Iterable[tuple[str, int]], video_id: str):
        self._media, self._video_id, self.metadata = media, video_id, media.metadata
        self._steps = [validate_variants([step])[0] for step in steps]
        # Steps up to the last compression process every frame; later steps process only the requested frames.
        compressions = [index for index, step in enumerate(self._steps) if step.kind == COMPRESSION]
        self._dense_step_count = max(compressions, default=-1) + 1

    def close(self) -> None:
        self._media.close()

    def get_frames_at(self, indices: Iterable[int]) -> Iterator[Frame]:
        requested = set(indices)
        source_indices = range(self.metadata.frame_count) if self._dense_step_count else requested
        frames = self._media.get_frames_at(source_indices)
        for step_index in range(self._dense_step_count):
            frames = self._apply_step(step_index, frames)
        frames = (frame for frame in frames if frame.index in requested)
        for step_index in range(self._dense_step_count, len(self._steps)):
            frames = self._apply_step(step_index, frames)
        return frames

    def _apply_step(self, step_index: int, frames: Iterator[Frame]) -> Iterator[Frame]:
        step = self._steps[step_index]
        if step.kind == COMPRESSION:
            yield from recompress_frames(frames, step.level, self.metadata.frame_rate)
            return
        for frame in frames:
            seed = step.derive_seed(step_index, "distortion", self._video_id, frame.index)
            yield Frame(
                frame.index, step.effect.apply(Patch.from_image(frame.get_rgb()), seed), frame.seconds
            )
