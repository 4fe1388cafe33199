"""`pointlight predict` for a classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pointlight.inference.assumptions import print_assumptions
from pointlight.inference.options import PredictOptions
from pointlight.inference.outputs import check_outputs_are_new, collect_error
from pointlight.inference.probabilities import predict_probabilities
from pointlight.io.points import read_point_file
from pointlight.io.table import write_csv


def _classify_file(task: Any, file: Path, options: PredictOptions) -> list[str]:
    """Prints the file's class, and returns its row of `predictions.csv`."""
    cloud = read_point_file(file, options.get_read_options(task.spec.extra_fields))
    print_assumptions(task, file, cloud, options)
    probabilities = predict_probabilities(task, cloud, up=options.up, scale=options.scale)[0].tolist()
    confidence = max(probabilities)
    class_name = task.classes[probabilities.index(confidence)]
    print(f"{file}: {class_name} ({confidence:.1%})")
    return [str(file), class_name, *(f"{value:.6f}" for value in (confidence, *probabilities))]


def classify_files(task: Any, files: Sequence[Path], options: PredictOptions) -> list[str]:
    """Prints each file's class, and writes `predictions.csv` if `options.output_directory` is set.

    Returns:
        An error message for each file that could not be classified.
    """
    table_path = options.get_output_directory() / "predictions.csv"
    if options.output_directory:
        check_outputs_are_new([table_path], options)
    rows = []
    error_messages: list[str] = []
    for file in files:
        with collect_error(file, error_messages):
            rows.append(_classify_file(task, file, options))
    if options.output_directory and rows:
        header = ["file", "class", "probability", *task.classes]
        write_csv(table_path, [header, *rows])
    return error_messages
