"""The options of `pointlight predict`. This module does not import Lightning."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pointlight.io.points.options import ReadOptions

DEFAULT_OUTPUT_DIRECTORY = Path("predictions")
CPU_MAX_VOXELS = 300_000  # On the CPU, the network's features share host memory with the cloud.


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """How `predict_files` interprets its input files, and where it writes the results.

    Attributes:
        output_directory: defaults to `predictions`. A classifier writes a file only if this is set.
        force: replace earlier results. Otherwise they are an error.
        columns, raw_color_range, raw_intensity_range: see `read_points`.
        label_field: the dimension of a LAS file's copy that receives the labels; see `write_labeled_las`.
        up, scale, sensor: see `resolve_assumptions`.
        max_voxels: for a segmenter; see `label_cloud`.
        refine: for a registration model; see `align_clouds`.
        features: write per-point features instead of predictions; see `write_features`.
    """

    output_directory: Path | None = None
    force: bool = False
    columns: Sequence[str] | None = None
    raw_color_range: Sequence[float] | None = None
    raw_intensity_range: Sequence[float] | None = None
    label_field: str | None = None
    up: str | None = None
    scale: float | None = None
    sensor: Sequence[float] | None = None
    max_voxels: int | None = None
    refine: bool = True
    features: bool = False

    def get_read_options(self, extra_fields: Sequence[str] = ()) -> ReadOptions:
        return ReadOptions(
            extra_fields=extra_fields,
            columns=self.columns,
            raw_color_range=self.raw_color_range,
            raw_intensity_range=self.raw_intensity_range,
            use_source_color=True,
        )

    def get_output_directory(self) -> Path:
        """Returns `output_directory` or its default, with `~` expanded."""
        return (self.output_directory or DEFAULT_OUTPUT_DIRECTORY).expanduser()
