"""Test a checkpoint: `pointlight eval ckpt_path=FILE [data.root=DIR] [key=value ...]`."""

from pointlight.runs.process import run_entry_point


def main(argv: list[str]) -> None:
    run_entry_point("eval", argv)
