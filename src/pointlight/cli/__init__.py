"""`pointlight COMMAND`. Each module here is a command, with a docstring and a `main(argv)`."""

import argparse
import ast
import importlib
import sys
from importlib import metadata
from pathlib import Path

from pointlight.runs.process import command_context


def run_command(command: str, argv: list[str]) -> None:
    """Runs a command. An error that the user can fix becomes one message and exit status 1."""
    with command_context():
        importlib.import_module(f"pointlight.cli.{_find_command_files()[command].stem}").main(argv)


def main() -> None:
    command_files = _find_command_files()
    summaries = [f"  {command:<10}{_read_summary(file)}" for command, file in command_files.items()]
    parser = argparse.ArgumentParser(
        prog="pointlight",
        usage="pointlight COMMAND [ARGUMENT ...]",
        epilog="\n".join(["commands:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "command", choices=command_files, metavar="COMMAND", help="see `pointlight COMMAND --help`"
    )
    parser.add_argument("--version", action="version", version=f"pointlight {_get_version()}")
    run_command(parser.parse_args(sys.argv[1:2]).command, sys.argv[2:])


def _find_command_files() -> dict[str, Path]:
    """A trailing underscore, as in `import_.py`, avoids a keyword."""
    return {file.stem.rstrip("_"): file for file in sorted(Path(__file__).parent.glob("[a-z]*.py"))}


def _read_summary(file: Path) -> str:
    """Returns the first line of a module's docstring, without importing the module."""
    return (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]


def _get_version() -> str:
    return next((package.version for package in metadata.distributions(name="pointlight")), "(not installed)")
