"""Loads a model and writes it for other programs: Gaussians as splat files, and a network as ONNX."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pointlight.errors import InputError
from pointlight.inference.gaussian_filters import GaussianFilter
from pointlight.inference.splat_classes import ClassSelection
from pointlight.io.splats import check_writable, write_gaussians
from pointlight.runs.splat_export import prepare_gaussians
from pointlight.runs.splats import load_splat_model


def check_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; --force overwrites it")


def _format_file_size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.1f} MB"


def export_gaussians(
    model_path: Path,
    output_paths: Sequence[Path],
    *,
    sh_degree: int = 3,
    up: str | None = None,
    keep_frame: bool = False,
    spz_axes: str = "RDF",
    selection: GaussianFilter | None = None,
    classes: ClassSelection | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the Gaussians at `model_path` to each output, in the format of its suffix.

    Args:
        sh_degree: spherical harmonics of a higher degree are dropped.
        up, keep_frame, selection: see `prepare_gaussians`.
        spz_axes: see `write_gaussians`.
    """
    output_paths = [path.expanduser() for path in output_paths]
    for path in output_paths:
        check_overwrite(path, overwrite)
        check_writable(path)
    gaussians, comments = prepare_gaussians(
        load_splat_model(model_path, classes),
        up=up,
        keep_frame=keep_frame,
        selection=selection or GaussianFilter(),
    )
    gaussians = replace(gaussians, sh=gaussians.sh[:, : (sh_degree + 1) ** 2])
    for path in output_paths:
        write_gaussians(gaussians, path, comments, spz_axes=spz_axes)
        print(f"{path}: {len(gaussians):,} Gaussians, {_format_file_size(path)}")


def export_network(
    checkpoint_path: Path,
    output_path: Path,
    *,
    plugin_library: Path | None = None,
    tables: bool = False,
    half: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a checkpoint's network as ONNX, and prints the error of ONNX Runtime's logits.

    Args:
        plugin_library: `libcuda_ops_onnxruntime.so`. If given, the graph uses its custom nodes.
        tables: see `export_onnx`.
        half: see `export_onnx`.
    """
    output_path = output_path.expanduser()
    check_overwrite(output_path, overwrite)

    # These import Lightning, which `export_gaussians` does not need for a plain file.
    from pointlight.interop.onnx import export_onnx
    from pointlight.runs.loading import load_task
    from pointlight.tasks.labeling import LabelingTask

    task = load_task(checkpoint_path.expanduser())
    if not isinstance(task, LabelingTask):
        raise InputError(
            f"{checkpoint_path} contains a model for {type(task).__name__.lower()}, which cannot be exported "
            "to ONNX. A classifier or a segmenter can."
        )
    plugin_library = plugin_library and plugin_library.expanduser()
    max_error = export_onnx(
        task.model, task.spec, task.classes, output_path, plugin_library, tables=tables, half=half
    )
    node_kind = "custom nodes" if plugin_library else "standard operators"
    print(
        f"{output_path}: {node_kind}, {_format_file_size(output_path)}. "
        f"ONNX Runtime's logits are within {max_error:.1e} of PyTorch's."
    )
