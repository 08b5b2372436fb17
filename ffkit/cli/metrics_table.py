"""Print metrics and comparisons as tables."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from ffkit.statistics.bootstrap import MIN_GROUPS_PER_CLASS, SIGNIFICANCE
from ffkit.statistics.metrics import Metrics, round_interval_outward

from .output import print_table

if TYPE_CHECKING:
    from sfdt_model import Comparison, Evaluation, Summary
    from sfdt_model.scores.comparison import Difference

COLUMNS = {"accuracy": "accuracy", "balanced_accuracy": "balanced", "auc": "AUC", "ap": "AP", "eer": "EER"}
FURTHER_COLUMNS = {"tpr_at_1pct_fpr": "TPR at 1% FPR", "ece": "ECE"}
"""Printed for the whole test set only, because a wider table would not fit a terminal."""
SLICE_COLUMNS = {"accuracy": "accuracy", "auc": "AUC", "eer": "EER", "fpr": "FPR"}
NO_INTERVAL = (
    f"A confidence interval requires {MIN_GROUPS_PER_CLASS} groups per class. A group shares its footage."
)


def print_summary(summary: "Summary") -> None:
    _print_metrics("method", _list_subsets(summary), summary.threshold)
    click.echo("\n".join(_format_counts(summary)))
    _print_slices(summary)


def print_evaluation(evaluation: "Evaluation") -> None:
    print_summary(evaluation)
    click.echo("\n".join(_format_notes(evaluation)))


def print_evaluations(evaluations: "Mapping[str, Evaluation]") -> None:
    _print_metrics("store", list(evaluations.items()), next(iter(evaluations.values())).threshold)
    for store, evaluation in evaluations.items():
        click.echo(" ".join([f"\n{store}:", *_format_counts(evaluation), *_format_notes(evaluation)]))
        _print_slices(evaluation)


def print_comparison(comparison: "Comparison") -> None:
    names = COLUMNS | FURTHER_COLUMNS
    results = [
        (name, level, names[metric], difference)
        for name, levels in _list_subsets(comparison)
        for level in ("video", "frame")
        for metric, difference in getattr(levels, level).items()
        if metric in names
    ]
    rows = [(*cells, *_format_difference(difference)) for *cells, difference in results]
    print_table(("method", "by", "metric", "A", "B", "A - B", "95% interval", "p"), rows)
    click.echo(
        f"\nIn percent. Lower is better for EER and ECE. * marks p < {SIGNIFICANCE}, uncorrected for multiple tests."
    )
    if any(difference.interval is None for *_, difference in results):
        click.echo(NO_INTERVAL)
    click.echo(f"Both scored {comparison.real_videos:,} real and {comparison.fake_videos:,} fake videos.")
    if comparison.only_in_a or comparison.only_in_b:
        click.echo(f"Excluded: {comparison.only_in_a:,} only in A, {comparison.only_in_b:,} only in B.")
    if missing := comparison.missing_test_videos:
        click.echo(f"Of the stores' test videos, A lacks {missing[0]:,} and B lacks {missing[1]:,}.")


def _list_subsets(overall: "Summary | Comparison") -> list[tuple[str, Any]]:
    return [("all", overall), *(overall.methods.items() if len(overall.methods) > 1 else ())]


def _print_metrics(heading: str, subsets: list[tuple[str, Any]], threshold: float) -> None:
    rows = [
        [name, level, metrics.count, *(_format_metric(metrics, column) for column in COLUMNS)]
        for name, levels in subsets
        for level, metrics in (("video", levels.video), ("frame", levels.frame))
    ]
    print_table([heading, "by", "count", *COLUMNS.values()], rows)
    intervals = ", with 95% intervals" * any(levels.video.intervals for _, levels in subsets)
    click.echo(f"\nIn percent{intervals}. A score of {threshold:g} or more is fake.")
    if not all(levels.video.intervals for _, levels in subsets):
        click.echo(NO_INTERVAL)


def _print_slices(summary: "Summary") -> None:
    for column, slices in summary.slices.items():
        click.echo()
        rows = [
            [value, part.video.count, *(_format_metric(part.video, name) for name in SLICE_COLUMNS)]
            for value, part in slices.items()
        ]
        print_table([column, "videos", *SLICE_COLUMNS.values()], rows)
        if gap := summary.fpr_gaps.get(column):
            click.echo(
                f"The largest gap in false-positive rate is {_format_estimate(gap.gap, gap.interval)} points, "
                f"between {gap.highest} and {gap.lowest}."
            )
        if count := summary.videos_without_value[column]:
            click.echo(f"Videos without a value of {column}: {count:,}.")


def _format_counts(summary: "Summary") -> Iterator[str]:
    further = [
        f"{title} is {_format_metric(summary.video, name)}"
        for name, title in FURTHER_COLUMNS.items()
        if getattr(summary.video, name) is not None
    ]
    if further:
        yield f"By video, {', and '.join(further)}."
    yield f"Measured on {summary.real_videos:,} real and {summary.fake_videos:,} fake videos."
    if summary.videos_without_face and summary.faceless_score is not None:
        yield f"Videos without a face, scored {summary.faceless_score:g}: {summary.videos_without_face:,}."
    elif summary.videos_without_face:
        yield f"Excluded videos without a face: {summary.videos_without_face:,}."
    if summary.unlabelled_videos:
        yield f"Excluded videos without a label: {summary.unlabelled_videos:,}."


def _format_notes(evaluation: "Evaluation") -> Iterator[str]:
    if tuned := evaluation.at_run_threshold:
        accuracy, balanced = tuned.video.accuracy or 0, tuned.video.balanced_accuracy
        yield (
            f"At the validation threshold {tuned.threshold:.3f}, video accuracy is {100 * accuracy:.2f}"
            + ("." if balanced is None else f", and balanced accuracy is {100 * balanced:.2f}.")
        )
    if localisation := evaluation.localisation:
        values = ", ".join(f"{100 * ap:.2f} at IoU {iou}" for iou, ap in localisation.ap.items())
        yield f"Localisation AP of {localisation.segment_count:,} visually faked segments: {values}."
    if evaluation.is_val_used_as_test:
        yield "The test videos are the dataset's val split, because its test release is missing."
    yield str(evaluation.overlap)
    yield f"The metrics, the scores and a page of the worst mistakes are in {evaluation.out}."


def _format_metric(metrics: Metrics, name: str) -> str:
    value = getattr(metrics, name)
    return "-" if value is None else _format_estimate(value, metrics.intervals.get(name))


def _format_estimate(value: float, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return f"{100 * value:.2f}"
    low, high = round_interval_outward(*(100 * end for end in interval))
    return f"{100 * value:.2f} ({low:.1f}-{high:.1f})"


def _format_difference(metric: "Difference") -> list[str]:
    values = [f"{100 * metric.a:.2f}", f"{100 * metric.b:.2f}", f"{100 * metric.difference:+.2f}"]
    if metric.interval is None or metric.p_value is None:
        return [*values, "-", "-"]
    low, high = round_interval_outward(*(100 * end for end in metric.interval))
    p_value = "<0.001" if metric.p_value < 0.001 else f"{metric.p_value:.3f}"
    return [*values, f"{low:+.1f} to {high:+.1f}", p_value + " *" * (metric.p_value < SIGNIFICANCE)]
