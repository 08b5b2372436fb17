"""Assign each real video the distortions of its fake, so that distortion does not predict the label."""

from ffkit.core.errors import InputError
from ffkit.core.records import REAL

from .inventory import Inventory
from .layouts.regular import VideoDirectory
from .manifest import DistortionSpec, fill_template
from .textfiles import normalize_path, read_lines

_LEVELS = ("1", "2", "3", "4", "5")


def add_distortions(inventory: Inventory, spec: DistortionSpec, directories: list[VideoDirectory]) -> None:
    """Fill `inventory.distortions`, and remove the real videos that the distortion list does not cover."""
    subset = directories[0].subset
    path = inventory.root / fill_template(spec.file, set=subset)
    if inventory.precropped or not path.is_file():
        cause = "face crops cannot be distorted: use the videos"
        raise InputError(
            f"The fakes of {subset} are distorted, so the reals require the same distortions, but "
            f"{cause if inventory.precropped else f'{path} is missing: restore it'}, or pass `clean_reals=True`."
        )
    for location, line in read_lines(path):
        name, *codes = line.split()
        fakes = [d for d in directories if d.spec.label == "fake" and d.match_name(normalize_path(name))]
        if not fakes or not codes:
            raise InputError(f"{location}: expected a fake's path and its distortions, found {line!r}.")
        steps = tuple(_parse_step(location, code, spec.kinds) for code in codes)
        inventory.distortions[fakes[0].create_entry(name).target] = steps
    files = [f for f in inventory.files if f.entry.label != REAL or f.entry.target in inventory.distortions]
    if excluded_count := len(inventory.files) - len(files):
        inventory.notes.append(f"Excluded {excluded_count:,} real videos that {path.name} does not cover.")
    inventory.files = files


def _parse_step(location: str, step: str, kinds: dict[str, str]) -> tuple[str, int]:
    code, _, level = step.partition(":")
    if code not in kinds or level not in _LEVELS:
        raise InputError(f"{location}: expected one of {', '.join(kinds)} and :1 to :5, found {step!r}.")
    return kinds[code], int(level)
