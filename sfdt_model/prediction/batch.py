"""Prediction on many inputs, in threads."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from itertools import islice

import numpy as np

from ffkit.core.errors import InputError
from ffkit.extract import FaceWindow
from ffkit.system.cpu import count_usable_cores
from ffkit.system.files import StrPath
from sfdt_model.runs.profile import Predictor

from . import SAMPLES_PER_SECOND
from .inputs import expand_inputs
from .predictor import WindowCallback, predict
from .results import Prediction

MAX_DEFAULT_WORKERS = 8


def predict_all(
    run: Predictor,
    inputs: StrPath | Sequence[StrPath],
    *,
    rate: float = SAMPLES_PER_SECOND,
    threshold: float | None = None,
    workers: int | None = None,
    images: str = "auto",
) -> Iterator[Prediction]:
    """Predict on files and on all the videos and stills below directories.

    Args:
        run: The result of `load_run` or `load_onnx`.
        inputs: One or more files or directories.
        rate: As for `predict`.
        threshold: As for `predict`.
        workers: The number of inputs in progress at once. By default one per core, up to 8.
        images: Whether a directory's images are `stills` or one video's `frames`. `auto` compares their pixels.

    Returns:
        Each input's prediction, as soon as it is finished.
    """
    paths = expand_inputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, images)
    return predict_paths(run, paths, rate=rate, threshold=threshold, workers=workers)


def predict_paths(
    run: Predictor,
    paths: Sequence[str],
    *,
    rate: float,
    threshold: float | None,
    workers: int | None,
    on_window: WindowCallback | None = None,
) -> Generator[Prediction, None, None]:
    """Like `predict_all`, for expanded paths. Closing the iterator cancels the predictions in progress."""
    if workers is not None and workers < 1:
        raise InputError(f"`workers` must be at least 1, not {workers}.")
    core_count, is_cancelled = count_usable_cores(), threading.Event()
    workers = max(1, min(workers or min(core_count, MAX_DEFAULT_WORKERS), len(paths)))
    threads = max(1, core_count // workers)

    def check_cancelled(window: FaceWindow, scores: np.ndarray) -> None:
        if is_cancelled.is_set():
            raise CancelledError
        if on_window:
            on_window(window, scores)

    def predict_path(path: str) -> Prediction:
        return predict(run, path, rate=rate, threshold=threshold, threads=threads, on_window=check_cancelled)

    with ThreadPoolExecutor(workers) as pool:
        try:
            yield from _map_unordered(pool, predict_path, paths, workers)
        finally:
            is_cancelled.set()


def _map_unordered[T, R](
    pool: ThreadPoolExecutor, function: Callable[[T], R], items: Iterable[T], max_pending: int
) -> Iterator[R]:
    remaining, pending = iter(items), set[Future[R]]()
    while pending := pending | {
        pool.submit(function, item) for item in islice(remaining, max_pending - len(pending))
    }:
        finished, pending = wait(pending, return_when=FIRST_COMPLETED)
        yield from (future.result() for future in finished)
