"""The CSV file of a batch: one row per input, appended as it finishes, so that an interrupted batch resumes."""

import csv
import fcntl
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from ffkit import __version__
from ffkit.core.errors import FfkitError, InputError, UnreadableVideoError
from ffkit.system.files import escape_csv_cell, translate_write_errors, unescape_csv_cell, write_bytes
from sfdt_model.runs.profile import DetectorProfile

from .inputs import compute_sha256, list_files
from .results import Prediction

_RESULT_COLUMNS = ("video", "verdict", "score", "probability", "segments", "status", "reason", "duration")
COLUMNS = (
    *_RESULT_COLUMNS,
    "face_count",
    "sha256",
    "threshold",
    "rate",
    "detector",
    "weights_digest",
    "version",
)

type Row = dict[str, str]


class PredictionTable:
    """A hidden journal beside the file has the full predictions, which a resumed report requires."""

    def __init__(self, path: Path, journal: BinaryIO, settings: Row):
        self._path, self._journal, self._settings = path, journal, settings

    def resume(self, paths: Sequence[str], *, with_details: bool) -> dict[str, Prediction]:
        """Return the finished predictions among `paths`. Drop the rows of the others, which will be replaced."""
        rows, details, finished = self._read_rows(), self._read_journal(), {}
        for path in paths:
            # Absolute, so that `inbox/a.mp4` and `./inbox/a.mp4` are one input.
            if not (row := rows.get(key := Path(path).absolute())):
                continue
            prediction = details.get((row["video"], row["sha256"]))
            if _is_current(row, path) and (prediction or not with_details):
                finished[path] = msgspec.structs.replace(prediction or _parse_row(row), video=path)
            else:
                del rows[key]
        write_bytes(
            self._path, b"".join(map(_encode_row, [COLUMNS, *(row.values() for row in rows.values())]))
        )
        return finished

    def append(self, prediction: Prediction) -> None:
        values = msgspec.structs.asdict(prediction) | self._settings | {"version": __version__}
        values["segments"] = "; ".join(
            f"{s.start:.2f}-{s.end:.2f} s (person {s.track})" for s in prediction.segments
        )
        with translate_write_errors(self._path), self._path.open("ab") as file:
            # The leading newline ends a line that an interrupt left incomplete.
            self._journal.write(b"\n" + json.dumps(msgspec.to_builtins(prediction)).encode())
            self._journal.flush()
            file.write(_encode_row(values[column] for column in COLUMNS))

    def _read_rows(self) -> dict[Path, Row]:
        text = self._path.read_bytes().decode("utf-8-sig", "surrogateescape") if self._path.exists() else ""
        try:
            header, *lines = list(csv.reader(io.StringIO(text, newline=""))) or [list(COLUMNS)]
        except csv.Error:
            header, lines = [], []
        if tuple(header) != COLUMNS:
            raise InputError(
                f"{self._path} exists and lacks the columns of `ffkit predict`. Name another `out`."
            )
        if lines and len(lines[-1]) < len(COLUMNS):  # an interrupted write
            lines.pop()
        if any(len(line) != len(COLUMNS) for line in filter(None, lines)):
            raise InputError(f"{self._path} has a row without {len(COLUMNS)} cells. Name another `out`.")
        rows = [dict(zip(COLUMNS, map(unescape_csv_cell, line), strict=True)) for line in lines if line]
        for name, requested in self._settings.items():
            if (stored := next((row[name] for row in rows if row[name] != requested), None)) is not None:
                raise InputError(
                    f"{self._path} was written with {name} {stored}, not {requested}. Name another `out`."
                )
        return {Path(row["video"]).absolute(): row for row in rows}

    def _read_journal(self) -> dict[tuple[str, str], Prediction]:
        self._journal.seek(0)
        predictions = {}
        for line in self._journal:
            with suppress(ValueError):
                prediction = msgspec.convert(json.loads(line), Prediction)
                predictions[prediction.video, prediction.sha256] = prediction
        return predictions


@contextmanager
def open_table(
    path: Path, profile: DetectorProfile, threshold: float, rate: float
) -> Iterator[PredictionTable]:
    """Lock the table at `path`, whose existing rows must have the same detector, `threshold` and `rate`."""
    settings = {"detector": profile.info.name, "weights_digest": profile.weights_digest}
    settings |= {"threshold": str(float(threshold)), "rate": str(float(rate))}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.jsonl").open("a+b") as journal:
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FfkitError(
                f"Another process is writing {path}. Wait for it, or name another `out`."
            ) from None
        if not path.exists():
            journal.truncate(0)
        yield PredictionTable(path, journal, settings)


def _is_current(row: Row, path: str) -> bool:
    with suppress(UnreadableVideoError):
        return row["status"] != "failed" and row["sha256"] == compute_sha256(list_files(path))
    return False


def _parse_row(row: Row) -> Prediction:
    fields = {name: value for name, value in row.items() if value and name != "segments"}
    return msgspec.convert(fields, Prediction, strict=False)


def _encode_row(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(escape_csv_cell, cells))
    return text.getvalue().encode(errors="surrogateescape")
