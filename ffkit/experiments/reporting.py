"""The last step of a pipeline: write its report in every format."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
from PIL import Image

from ffkit import __version__
from ffkit.core.fingerprints import build_directory_name
from ffkit.report import save_page
from ffkit.system.files import compute_file_digest, expand_user_path, write_bytes, write_csv

from .document import compose_document
from .figures import write_figures
from .markup import to_latex, to_latex_tables, to_markdown
from .plan import PipelinePlan
from .results import Estimate, Results
from .slices import GAP_COLUMN, list_slices
from .steps import Resources


@dataclass(frozen=True)
class ReportStep:
    plan: PipelinePlan

    def __str__(self) -> str:
        return "write the report"

    @cached_property
    def html_path(self) -> Path:
        """Requires all score files to exist."""
        pipeline = self.plan.pipeline
        paths = (measurement.scores_path for measurement in self.plan.measurements)
        scores = [(path.parts[-4:], compute_file_digest(path)) for path in paths]
        metadata = [
            compute_file_digest(expand_user_path(item.metadata)) for item in pipeline.columns if item.metadata
        ]
        name = build_directory_name(
            f"{pipeline.name} {pipeline.scheme}", pipeline, scores, __version__, *metadata
        )
        return self.plan.paths.output_directory / "reports" / name / "report.html"

    def is_done(self) -> bool:
        return all(step.is_done() for step in self.plan.steps) and self.html_path.exists()

    def run(self, resources: Resources) -> None:
        results, directory = Results(self.plan), self.html_path.parent
        captions = write_figures(directory, results)
        document = compose_document(results, captions)
        write_bytes(directory / "pipeline.json", msgspec.json.format(msgspec.json.encode(self.plan.pipeline)))
        write_bytes(directory / "report.md", to_markdown(document).encode())
        write_bytes(directory / "report.tex", to_latex(document).encode())
        write_bytes(directory / "tables.tex", to_latex_tables(document).encode())
        _write_cells(directory / "tables.csv", results)
        _write_measurements(directory / "measurements.csv", results)
        _write_slices(directory / "slices.csv", results)
        context = {
            "document": document,
            "images": {name: _read_image(directory / f"{name}.png") for name in captions},
        }
        # Written last, since it marks the step as done.
        save_page(self.html_path, "report.html.j2", package="ffkit.experiments", **context)


def _write_cells(path: Path, results: Results) -> None:
    rows = (
        (metric, row.name, row.origin, column, *_round_estimate(cell))
        for metric in results.pipeline.metrics
        for row in results.iterate_rows(metric)
        for column, cell in row.cells.items()
        if cell
    )
    write_csv(path, ("metric", "model", "origin", "column", *Estimate._fields), rows)


def _write_slices(path: Path, results: Results) -> None:
    # The gap is the same for every metric, so the dictionary keeps one of its rows.
    cells = {
        ("fpr_gap" if value == GAP_COLUMN else metric, row.name, slices.column.name, slices.key, value): cell
        for slices in list_slices(results)
        for metric in results.pipeline.metrics
        for row in slices.list_rows(metric)
        for value, cell in row.cells.items()
        if cell
    }
    if cells:
        header = ("metric", "model", "column", "by", "slice", *Estimate._fields[:-1])
        write_csv(path, header, ((*key, *_round_estimate(cell)[:-1]) for key, cell in cells.items()))


def _round_estimate(estimate: Estimate) -> list[float | None]:
    return [value and round(value, 6) for value in estimate]


def _write_measurements(path: Path, results: Results) -> None:
    metrics, rows = results.pipeline.metrics, []
    for measurement in results.plan.measurements:
        estimates = (results.estimate_metric(metric, [measurement]) for metric in metrics)
        values = (round(estimate.value, 6) if estimate else None for estimate in estimates)
        key = (measurement.row, measurement.column.name, measurement.seed, measurement.level)
        rows.append((*key, *values, os.path.relpath(measurement.scores_path, path.parent)))
    write_csv(path, ("model", "column", "seed", "level", *metrics, "scores"), rows)


def _read_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")
