"""The `rslossbench` command."""

import sys
from io import TextIOWrapper
from typing import Any

import click

from rslossbench._utils.allocator import allow_allocator_tuning
from rslossbench.cli.data import data_commands
from rslossbench.cli.evaluate import evaluate_command
from rslossbench.cli.plugins import list_command, plugins_commands
from rslossbench.cli.predict import predict_command
from rslossbench.cli.run import bench_command, report_command, run_command
from rslossbench.errors import UserError
from rslossbench.runs.isolation import isolate_runs


class _CommandGroup(click.Group):
    """Prints a `UserError` as a message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_CommandGroup,
    commands=[
        run_command,
        bench_command,
        report_command,
        predict_command,
        evaluate_command,
        data_commands,
        list_command,
        plugins_commands,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="rslossbench")
def main() -> None:
    """Find out which loss and model work on your remote-sensing data."""


def run_cli() -> None:
    """Run the installed command. Unlike `main`, it changes process-wide state and isolates runs in a worker process."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover the user's names
    allow_allocator_tuning()
    with isolate_runs():
        main(prog_name="rslossbench")
