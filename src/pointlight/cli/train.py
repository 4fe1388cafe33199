"""Train an experiment and test it: `pointlight train experiment=NAME [key=value ...]`."""

from pointlight.runs.process import run_entry_point


def main(argv: list[str]) -> None:
    run_entry_point("train", argv)
