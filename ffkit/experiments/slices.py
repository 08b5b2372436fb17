"""A column's metrics for each value of a key in its `metadata` file."""

from functools import partial
from typing import NamedTuple

from sfdt_model.scores.summary import Summary

from .pipeline import Column
from .plan import Measurement
from .results import Estimate, ResultRow, Results, average_measurements, get_estimate

GAP_COLUMN = ""
"""The key of the largest gap in false-positive rate among a row's cells. No slice has an empty value."""


class SliceResults(NamedTuple):
    results: Results
    column: Column
    key: str

    @property
    def video_counts(self) -> dict[str, int]:
        """The number of scored videos per value: the maximum over the rows, which may exclude different videos."""
        counts: dict[str, int] = {}
        for row in self.results.pipeline.row_names:
            for value, metrics in (
                self._summarise(self.results.select_cell(row, self.column)[0]).slices[self.key].items()
            ):
                counts[value] = max(counts.get(value, 0), metrics.video.count)
        return counts

    def count_videos_without_value(self) -> int:
        measurement = self.results.select_cell(self.results.baseline_row, self.column)[0]
        return self._summarise(measurement).videos_without_value.get(self.key, 0)

    def list_rows(self, metric: str) -> list[ResultRow]:
        rows = self.results.pipeline.row_names
        return [ResultRow(row, self.results.origin, self._compute_cells(row, metric)) for row in rows]

    def _compute_cells(self, row: str, metric: str) -> dict[str, Estimate | None]:
        def estimate_cell(value: str, measurement: Measurement) -> Estimate | None:
            summary = self._summarise(measurement)
            if value != GAP_COLUMN:
                metrics = summary.slices[self.key].get(value)
                return get_estimate(metrics, metric) if metrics else None
            gap = summary.fpr_gaps.get(self.key)
            return Estimate.from_fractions(gap.gap, gap.interval) if gap else None

        measurements = self.results.select_cell(row, self.column)
        return {
            value: average_measurements(measurements, partial(estimate_cell, value))
            for value in (*self.video_counts, GAP_COLUMN)
        }

    def _summarise(self, measurement: Measurement) -> Summary:
        return self.results.summarise_scores(
            measurement.scores_path, metadata=self.column.metadata, by=self.column.by
        )


def list_slices(results: Results) -> list[SliceResults]:
    columns = results.pipeline.columns
    return [SliceResults(results, column, key) for column in columns for key in dict.fromkeys(column.by)]
