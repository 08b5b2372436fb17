"""The options that the detector commands share."""

import ast
import os
from collections.abc import Callable
from typing import Any

import click

from ffkit.core.records import SCHEMES, SPLITS
from ffkit.system.files import expand_user_path
from sfdt_model.models.published import PUBLISHED_DETECTORS
from sfdt_model.settings import DEVICES, OVERLAP_RULES, PRECISIONS

SCHEME_HELP = (
    "How videos are divided into train, val and test: by the dataset's lists (official), with each real video "
    "and its fakes kept together (grouped), or at random as in the SFDT paper, which leaks (paper)."
)


def _parse_keywords(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise click.BadParameter(f"write KEY=VALUE, such as width=64, and not {pair!r}.")
        try:
            arguments[key] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            arguments[key] = text
    return arguments


arguments_option = click.option(
    "--model-arg",
    "arguments",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_keywords,
    help="A keyword argument for building the detector, such as width=64. Repeatable.",
)
device_option = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="auto",
    help="Where the detector runs. auto takes an NVIDIA GPU if torch can use one, and else the CPU.",
)
methods_option = click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME",
    help="Use only the fakes of this method, such as Deepfakes, with all real videos. Repeatable.",
)
split_option = click.option(
    "--split", type=click.Choice((*SPLITS, "all")), default="test", help="The split to evaluate."
)
test_scheme_option = click.option(
    "--scheme",
    type=click.Choice(SCHEMES),
    help=f"{SCHEME_HELP}  [default: the run's on the dataset that it trained on, else official]",
)
other_crop_option = click.option(
    "--allow-other-crop",
    is_flag=True,
    help="Accept a store whose crop or face size differs from that of the training faces.",
)
micro_batch_option = click.option(
    "--micro-batch",
    type=int,
    help="Faces per forward pass in training. Lower it if memory runs out; the batch size stays the same.  "
    "[default: as many as fit]",
)
compile_option = click.option(
    "--compile/--no-compile",
    default=None,
    help="Train with torch.compile, which starts slowly and then runs faster.  "
    "[default: for a long run on a GPU, if its tools are installed]",
)
workers_option = click.option(
    "--workers",
    type=int,
    help="Processes that make training batches. 0 uses two threads.  [default: by the device and the cores]",
)
overlap_option = click.option(
    "--overlap",
    type=click.Choice(OVERLAP_RULES),
    default="auto",
    help="Keep or drop test videos that the detector trained on, or whose footage it trained on. auto drops both "
    "kinds, except that the training dataset's published test split keeps shared footage.",
)
trained_on_option = click.option(
    "--trained-on",
    multiple=True,
    metavar="DATA[:SPLIT]",
    help="What an external detector trained on: a dataset such as ffpp, a store, or none. That means its train "
    "and val splits, unless :train or :all follows. Repeatable.",
)
RUN_HELP = (
    "RUN is the directory that `ffkit train` made; or your own detector as FILE.py:NAME, with its --weights; or a "
    f"published one: {', '.join(PUBLISHED_DETECTORS)}."
)
_LOADING_OPTIONS = {
    "device": device_option,
    "precision": click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="auto",
        help="bf16 is faster on hardware that has it, and changes scores slightly. auto uses it there for a run on a "
        "pretrained transformer, and else fp32.",
    ),
    "trained_on": trained_on_option,
    "weights": click.option(
        "--weights",
        type=expand_user_path,
        metavar="FILE",
        help="The weights of a detector that was trained elsewhere, or a run's frozen ones.",
    ),
    "arguments": arguments_option,
    "model": click.option(
        "--model",
        metavar="FILE.py:NAME",
        help="The code of your own detector, for its run or its file of weights. No other code is ever run.",
    ),
}


def add_loading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `load_run`."""
    for option in _LOADING_OPTIONS.values():
        command = option(command)
    return command


def pop_loading_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _LOADING_OPTIONS}


def is_rank_zero() -> bool:
    """Under `torchrun`, every process has the result, and one prints it."""
    return os.environ.get("RANK", "0") == "0"
