"""Validation of pipeline files and options. These tests do not require torch."""

import random
from collections import Counter
from importlib.resources import files
from pathlib import Path

import pytest
from click.testing import CliRunner

from ffkit.cli import main
from ffkit.experiments.pipeline import load_built_in_pipelines, load_pipeline
from ffkit.experiments.plan import PipelinePaths
from ffkit.experiments.runner import plan_pipeline
from tests.experiments.support import BLUR_PIPELINE, PIPELINE, write_pipeline
from tests.support import run_ffkit


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("epochs", "epocs", "epocs"),
        ("frames", "frams", "frams"),
        ("models", "modles", "modles"),
        ("perturb =", "perterb =", "perterb"),
        ("dataset =", "datset =", "datset"),
        ('"celebdf"', '"celebfd"', "celebfd"),
        ('"blur"', '"blurr"', "blurr"),
        ("[1]", "[6]", "level 6"),
        ('"Blur"', '"Clean"', "'Clean' twice"),
        ("epochs = 1", "seed = 0", "'seeds'"),
        ("epochs = 1", "epochs = 0", "epochs"),
        ("epochs = 1", 'init = ""', "'init'"),
        ('"celebdf"', '"celebdf", root = "~nobody-here"', "~nobody-here"),
        ("figures = []", 'figures = ["umap"]', "umap"),
        ("figures = []", 'uncertainty = "bars"', "bars"),
        ("figures = []", 'variants = [{ name = "A", blnds = 0 }]', "blnds"),
        ("figures = []", 'variants = [{ name = "A", blends = 2 }]', "variant 'A'"),
        ("figures = []", 'variants = [{ name = "A", seed = 2 }]', "'seeds'"),
        ('"Clean"', '"Clean", crop = "tigth"', "tigth"),
        ('"Clean"', '"Clean", by = ["site"]', "'metadata'"),
        ('"Clean"', '"Clean", on = "crop"', "'perturb'"),
        ("sfdt-pico", "auto", "Name a model"),
        ('train_on = { dataset = "celebdf" }', "", "train_on"),
    ],
)
def test_invalid_value_is_named_before_extraction(old, new, expected_text, celebdf):
    assert expected_text in run_ffkit("run", write_pipeline(BLUR_PIPELINE.replace(old, new)), status=2).stderr
    assert not Path("shards").exists()


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (("--model", "meso4"), "switches"),
        (("--seed", "-1"), "seed"),
        (("--epochs", "0"), "epochs"),
        (("--root", "data"), "NAME=DIR"),
        (("--root", "ffp=data"), "'ffp'"),
    ],
)
def test_options_are_validated_like_the_file(options, expected_text):
    assert expected_text in run_ffkit("run", "ablation", *options, status=2).stderr


def mutate_text(text, rng):
    edge_values = [
        '""',
        "-1",
        "0",
        "1e99",
        "nan",
        "9" * 30,
        "[]",
        "{}",
        "[[]]",
        "true",
        '"\\u0000"',
        '"~x/.."',
        '"é.toml"',
    ]
    words = text.split(" ")
    index = rng.randrange(len(words))
    value_indices = [position + 1 for position, word in enumerate(words) if word == "="]
    match rng.randrange(4):
        case 0:
            del words[index]
        case 1:
            words[index] = rng.choice(words)
        case 2:
            words[index] = words[index][:-1] + chr(rng.randrange(256))
        case _:
            index = rng.choice(value_indices)
            ending = "," if words[index].endswith(",") else "".join(words[index].partition("\n")[1:])
            words[index] = rng.choice(edge_values) + ending
    return " ".join(words)


def test_mutated_pipelines_return_a_plan_or_an_input_error(celebdf):
    with_paths = BLUR_PIPELINE.replace(
        '"celebdf"', '"celebdf", root = "data/celebdf", splits = "data/celebdf"'
    )
    texts = [with_paths, with_paths + 'init = "random"\nlearning_rate = 0.1\n']
    texts += [(files("ffkit.pipelines") / f"{name}.toml").read_text() for name in load_built_in_pipelines()]
    statuses = Counter()
    for seed in range(350):
        pipeline = write_pipeline(mutate_text(texts[seed % len(texts)], random.Random(seed)))
        result = CliRunner().invoke(main, ["run", pipeline, "--dry-run"], catch_exceptions=False)
        assert result.exit_code == 0 or result.stderr.startswith("Error: "), seed
        statuses[result.exit_code] += 1
    assert statuses.keys() == {0, 2}


@pytest.mark.parametrize(
    ("models", "variant", "status"), [("sfdt-pico", "linear:clip", 0), ("sfdt:clip", "meso4", 2)]
)
def test_variant_arguments_are_validated_against_its_model(celebdf, models, variant, status):
    row = f'[[variants]]\nname = "Other"\nmodel = "{variant}"\narguments = {{ size = 112 }}\n'
    Path("pipeline.toml").write_text(BLUR_PIPELINE.replace("sfdt-pico", models) + row)
    assert (
        "takes 'arguments'" in run_ffkit("run", "pipeline.toml", "--dry-run", status=status).stderr
    ) == bool(status)


def test_variant_overrides_any_training_setting():
    variants = 'variants = [{ name = "A" }, { name = "No blends", recipe = "ffkit", blends = 0, steps = 5 }]'
    path = write_pipeline(variants + PIPELINE + "blends = 0.5")
    first, second = load_pipeline(path).trained_rows
    assert (first.name, first.settings.blends, first.settings.epochs) == ("A", 0.5, 1)
    settings = second.settings
    assert (settings.blends, settings.steps, settings.epochs, settings.batch_size) == (0, 5, None, 16)

    paths = PipelinePaths(Path("runs"), Path("shards"), {})
    rows = plan_pipeline(path, paths, epochs=3, models=("meso4", "xception")).pipeline.trained_rows
    assert (rows[3].name, rows[3].settings.epochs, rows[3].settings.blends) == ("xception: No blends", 3, 0)


@pytest.mark.parametrize("directory", ["study", "{cwd}/study"])
def test_recipe_file_is_resolved_against_the_pipeline_directory_first(directory):
    Path("study").mkdir()
    for name in ("study/both.py", "both.py", "top.py"):
        Path(name).touch()
    variants = """variants = [
        { name = "A" },
        { name = "B", recipe = "both.py:b" },
        { name = "C", recipe = "top.py:c" },
        { name = "D", recipe = "sbi" },
    ]"""
    path = f"{directory.format(cwd=Path.cwd())}/pipeline.toml"
    pipeline = load_pipeline(write_pipeline(variants + PIPELINE + 'recipe = "both.py:a"', path))
    recipes = [row.settings.recipe for row in pipeline.trained_rows]
    assert recipes == ["study/both.py:a", "study/both.py:b", "top.py:c", "sbi"]
