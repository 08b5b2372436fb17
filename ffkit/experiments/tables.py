"""The result tables of a report, formatted for a paper: one per metric, and one per metric and sliced column."""

from collections.abc import Sequence

from ffkit.statistics.metrics import round_interval_outward

from .markup import Cell, ReportTable, escape_latex
from .pipeline import LOWER_IS_BETTER, MEAN_COLUMN, METRICS, Pipeline
from .results import PUBLISHED, Estimate, ResultRow, Results
from .slices import GAP_COLUMN, SliceResults


def build_metric_table(results: Results, metric: str) -> ReportTable:
    header = [Cell(column.name, column.latex_name) for column in results.pipeline.columns]
    header += [Cell(MEAN_COLUMN)] * results.pipeline.mean
    columns = [(cell, cell.text, metric) for cell in header]
    return _build_table(results, f"{METRICS[metric]} (%)", columns, list(results.iterate_rows(metric)))


def build_slice_table(results: Results, slices: SliceResults, metric: str) -> ReportTable:
    columns = [
        (Cell(f"{value} (n = {count:,})"), value, metric) for value, count in slices.video_counts.items()
    ]
    columns.append((Cell("Largest FPR gap"), GAP_COLUMN, "video_fpr"))
    title = f"{METRICS[metric]} (%) on {slices.column.name}, by {slices.key}"
    return _build_table(results, title, columns, slices.list_rows(metric))


def _build_table(
    results: Results, title: str, columns: Sequence[tuple[Cell, str, str]], rows: Sequence[ResultRow]
) -> ReportTable:
    """`columns` has each column's header, its key in `ResultRow.cells`, and its metric."""
    names, has_origin = _get_row_names(results.pipeline), any(row.origin == PUBLISHED for row in rows)
    lines = [[names.get(row.name, Cell(row.name)), *[Cell(row.origin)] * has_origin] for row in rows]
    for _, key, metric in columns:
        best = _find_best_value([row.cells.get(key) for row in rows if row.origin != PUBLISHED], metric)
        for line, row in zip(lines, rows, strict=True):
            estimate = row.cells.get(key)
            is_best = estimate is not None and row.origin != PUBLISHED and round(estimate.value, 2) == best
            line.append(_format_estimate(estimate, results.pipeline.uncertainty, is_best=is_best))
    title += ", on generated videos" * results.plan.is_smoke_test
    return ReportTable(
        title, [Cell("Model"), *[Cell("Origin")] * has_origin], [cell for cell, *_ in columns], lines
    )


def _get_row_names(pipeline: Pipeline) -> dict[str, Cell]:
    names = {spec.title: Cell(spec.title, spec.latex_name) for spec in pipeline.external_models}
    for name, variant, _ in pipeline.trained_rows:
        model_prefix = escape_latex(name.removesuffix(variant.name)) + " "
        names[name] = Cell(name, variant.latex_name and model_prefix.lstrip() + variant.latex_name)
    return names


def _find_best_value(estimates: Sequence[Estimate | None], metric: str) -> float | None:
    """Round as the cells do, so that all equal cells are bold. Return None if no two cells differ."""
    if len(values := {round(estimate.value, 2) for estimate in estimates if estimate}) < 2:
        return None
    return min(values) if metric.partition("_")[2] in LOWER_IS_BETTER else max(values)


def _format_estimate(estimate: Estimate | None, uncertainty: str, *, is_best: bool) -> Cell:
    if estimate is None:
        return Cell("-", "--")
    text = f"{estimate.value:.2f}"
    latex = rf"\textbf{{{text}}}" if is_best else text
    if uncertainty in ("both", "deviation") and (deviation := estimate.seed_deviation) is not None:
        text, latex = f"{text} ± {deviation:.2f}", rf"{latex} $\pm$ {deviation:.2f}"
    if uncertainty in ("both", "interval") and estimate.low is not None and estimate.high is not None:
        low, high = round_interval_outward(estimate.low, estimate.high)
        text, latex = f"{text} ({low:.1f}-{high:.1f})", f"{latex} ({low:.1f}--{high:.1f})"
    if uncertainty != "none" and estimate.is_significant:
        text, latex = f"{text} *", latex + "$^*$"
    return Cell(text, latex, is_best)
