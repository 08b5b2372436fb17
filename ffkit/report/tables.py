"""Format an `Overview` as text and tables, which the terminal and the preview page share."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import asdict
from tqdm import tqdm

from ffkit.core.records import SPLITS
from ffkit.store import STATUSES

from .overview import Overview
from .shortcuts import CONFIDENCE


class OverviewTable(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: Sequence[tuple[object, ...]]
    notes: Sequence[str] = ()


def format_summary(overview: Overview) -> list[str]:
    settings = asdict(overview.settings)
    del settings["detector_sha256"], settings["perturbation"]
    settings = {name: value for name, value in settings.items() if value is not False and value != ""}
    lines = [
        f"{overview.faces:,} faces from {overview.videos:,} videos of {', '.join(overview.datasets)}; "
        f"{tqdm.format_sizeof(overview.bytes, 'B')} in {overview.shards:,} shards",
        "Settings: " + ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.items()),
    ]
    if overview.interlaced:
        lines.append(f"Interlaced: {overview.interlaced:,} videos, stored without deinterlacing")
    if count := overview.altered_unknown:
        lines.append(f"Excluded from training: {count:,} fakes with no face that is known to be altered")
    if variant := overview.settings.perturbation:
        lines.append(f"Perturbed: {variant.kind} at level {variant.level}, on the {variant.on}")
    return lines


def format_warnings(overview: Overview) -> list[str]:
    unfinished = (
        f"Unfinished: {overview.pending:,} videos are missing. Rerun the command that made the store."
    )
    return [unfinished] * bool(overview.pending) + [
        f"Shortcut: {shortcut.feature} alone predicts the label with an AUC of {shortcut.auc:.2f}."
        for shortcut in overview.shortcuts
        if shortcut.flagged
    ]


def build_tables(overview: Overview) -> list[OverviewTable]:
    builders = (_build_coverage_table, _build_split_table, _build_shortcut_table)
    return [table for build in builders if (table := build(overview)).rows]


def _build_coverage_table(overview: Overview) -> OverviewTable:
    rows = [
        (
            *(row.class_name, "(all)" if row.method is None else row.method, row.videos),
            *(*row.statuses.values(), row.faces, f"{row.frames_with_face:.1%}", row.several_people),
        )
        for row in overview.coverage
    ]
    header = ("class", "method", "videos", *STATUSES, "faces", "frames with a face", "several people")
    return OverviewTable("Coverage", header, rows)


def _build_split_table(overview: Overview) -> OverviewTable:
    rows = [
        (counts.scheme, *("{real:,} / {fake:,}".format(**counts.videos[split]) for split in SPLITS))
        for counts in overview.splits
    ]
    notes = [f"Leakage, {counts.scheme}: {counts.leakage}." for counts in overview.splits]
    notes += [
        f"No {scheme} split: its lists were missing. Run `ffkit extract --out STORE --splits DIR`."
        for scheme in overview.unavailable_schemes
    ]
    return OverviewTable("Splits (real / fake videos)", ("scheme", *SPLITS), rows, notes)


def _build_shortcut_table(overview: Overview) -> OverviewTable:
    rows = [
        (s.feature, f"{s.auc:.3f}", "{:.2f}-{:.2f}".format(*s.interval), s.real, s.fake)
        for s in overview.shortcuts
    ]
    title = "Shortcuts: how well one property predicts the label (an AUC of 0.5 is chance)"
    header = ("feature", "AUC", f"{CONFIDENCE:.1%} interval", "typical real", "typical fake")
    return OverviewTable(title, header, rows)
