from pathlib import Path

import click

from ffkit.system.files import expand_user_path


@click.command("demo")
@click.argument("directory", type=expand_user_path, default="ffkit-demo", metavar="[DIR]")
def command(directory: Path) -> None:
    """Run the main commands on generated videos, with no dataset.

    All files are written to DIR (default: ffkit-demo).
    """
    from ffkit.experiments.demo import run_demo

    for line in run_demo(directory):
        click.echo(line)
