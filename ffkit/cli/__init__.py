"""The `ffkit` command. Each subcommand is a module here, and imports heavy libraries only when it runs."""

from importlib import import_module
from typing import Any

import click

from ffkit import __version__
from ffkit.core.errors import FfkitError

# In workflow order, for `--help`.
COMMANDS = (
    *("demo", "scan", "extract", "info", "verify", "preview", "export", "perturb"),
    *("train", "eval", "calibrate", "predict", "explain", "score", "compare", "run", "doctor"),
)


class LazyGroup(click.Group):
    """Imports subcommands on demand, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"ffkit.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently on `ffkit ... | head`
        except (FfkitError, OSError) as error:
            from .output import replace_settings_with_flags

            command = self.get_command(ctx, ctx.invoked_subcommand or "")
            click.echo(f"Error: {replace_settings_with_flags(str(error), command)}", err=True)
            ctx.exit(error.exit_status if isinstance(error, FfkitError) else 1)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="ffkit")
def main() -> None:
    """Extract aligned faces from deepfake datasets, and train detectors on them."""
    from .output import log_to_stderr

    log_to_stderr()
