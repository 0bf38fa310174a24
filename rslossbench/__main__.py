"""Runs the command line as `python -m rslossbench`."""

from rslossbench.cli.main import run_cli

if __name__ == "__main__":
    run_cli()
