"""Rank runs and show the settings that differ: `pointlight compare RUN...`."""

import argparse
from pathlib import Path

from pointlight.runs.comparison import compare_directories


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="pointlight compare", description=__doc__)
    parser.add_argument(
        "directories", metavar="RUN", type=Path, nargs="+", help="a run, or a directory of runs"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table to this file")
    args = parser.parse_args(argv)
    compare_directories(args.directories, args.csv)
