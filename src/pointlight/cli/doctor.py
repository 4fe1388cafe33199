"""Report which kernels were built, for which GPUs, and how to fix a mismatch."""

import argparse
import sys

from pointlight.runs.diagnostics import check_installation


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="pointlight doctor", description=__doc__).parse_args(argv)
    problems = check_installation()
    print("", *(problems or ["No problems found."]), sep="\n")
    if problems:
        sys.exit(1)
