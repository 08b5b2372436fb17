"""Helpers that run pipelines and read their reports."""

import csv
import json
from pathlib import Path

from tests.support import run_ffkit

PIPELINE = """
models = ["sfdt-pico"]
train_on = { dataset = "celebdf" }
columns = [{ name = "Clean" }]
figures = []

[extraction]
frames = 2
size = 64

[training]
epochs = 1
batch_size = 16
"""
EXTRACT_COMMAND = ("extract", "--dataset", "celebdf", "--frames", 2, "--size", 64, "--workers", 1)
"""Creates the store that `PIPELINE` uses."""


def add_column(pipeline, column):
    return pipeline.replace('{ name = "Clean" }', f'{{ name = "Clean" }}, {column}')


BLUR_PIPELINE = add_column(PIPELINE, '{ name = "Blur", perturb = "blur", levels = [1] }')


def write_pipeline(text, path="pipeline.toml"):
    Path(path).write_text(text)
    return path


def run_pipeline(*arguments, status=0):
    result = run_ffkit("run", *arguments, "--workers", 1, "--device", "cpu", "--json", status=status)
    return json.loads(result.stdout)


def get_pending_steps(result):
    """Return the first word of each step that was not done before the run."""
    return [step["step"].split()[0] for step in result["steps"] if not step["done"]]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_report_csv(result, name):
    return read_csv(Path(result["report"]).with_name(name))


def read_report(result, suffix=".html"):
    return Path(result["report"]).with_suffix(suffix).read_text()


def read_report_table(result, title):
    """Return the cells of a Markdown table, keyed by the first cell of each row."""
    table = read_report(result, ".md").partition(f"## {title}")[2].split("\n\n")[1]
    rows = [[cell.strip() for cell in line.strip("|").split(" | ")] for line in table.splitlines()[2:]]
    return {name: cells for name, *cells in rows}


def find_scores(result, **expected):
    """Return the path of the one score file whose row in measurements.csv has the `expected` values."""
    rows = read_report_csv(result, "measurements.csv")
    (row,) = [row for row in rows if all(row[key] == str(value) for key, value in expected.items())]
    return Path(result["report"]).parent / row["scores"]


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*") if path.is_file()}
