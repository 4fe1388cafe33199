"""Builds a TensorRT-RTX engine from an exported graph. That needs no GPU."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path


def _import_tensorrt(needs_plugins: bool) -> Any:
    try:
        import tensorrt_rtx_libs  # loads the shared libraries that the bindings link to
    except ImportError as error:
        raise InputError(
            "an engine needs TensorRT-RTX: pip install -e '.[tensorrt]' in the checkout"
        ) from error
    import tensorrt_rtx_bindings

    # To add a plugin layer, the parser opens the library by a name that the wheel lacks, or aborts.
    link = Path(tensorrt_rtx_libs.__file__).with_name("libtensorrt_rtx.so")
    if needs_plugins and not link.exists():
        raise InputError(f"TensorRT-RTX's parser needs this link for plugins: ln -s {link.name}.1 {link}")
    return tensorrt_rtx_bindings


@cache  # TensorRT refuses to register a plugin twice
def _load_plugins(trt: Any, library: Path) -> None:
    if not trt.get_plugin_registry().load_library(str(library)):
        raise InputError(f"TensorRT cannot load the plugin library {library}")


def _make_profile(builder: Any, network: Any, sizes: Mapping[str, tuple[int, int, int]]) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        ranges = []
        for axis, size in enumerate(tensor.shape):
            if size >= 0:
                ranges.append([size] * 3)
                continue
            name, _, extra = tensor.get_dimension_name(axis).partition(" + ")
            if name not in sizes or not 1 <= sizes[name][0] <= sizes[name][1] <= sizes[name][2]:
                raise InputError(
                    f"sizes[{name!r}] must be (minimum, typical, maximum), ascending from at least 1, "
                    f"not {sizes.get(name)}"
                )
            ranges.append([count + int(extra or 0) for count in sizes[name]])
        profile.set_shape(tensor.name, *zip(*ranges, strict=True))
    return profile


def build_engine(
    graph_path: str | Path,
    engine_path: str | Path,
    sizes: Mapping[str, tuple[int, int, int]],
    *,
    plugin_library: str | Path | None = None,
    compute_capability: int | None = None,
) -> None:
    """Writes an engine with dynamic shapes, in the precision that the graph was exported with.

    Args:
        graph_path: a PointNet++ graph, or a voxel network's graph that was exported with `--tables`.
        engine_path: the output file.
        sizes: the minimum, typical and maximum of each dynamic size: `batch` and `size` for PointNet++, and
            `voxels_0`, `voxels_1`, ... for the stages of a voxel network.
        plugin_library: `libcuda_ops_tensorrt.so`, for a graph with custom nodes.
        compute_capability: one target, such as 86. By default, TensorRT-RTX's own set of targets.
    """
    trt = _import_tensorrt(needs_plugins=plugin_library is not None)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default: it rounds a float32 product's inputs to 10 bits
    if compute_capability is not None:
        targets = {
            target.value: target for target in trt.ComputeCapability.__members__.values() if target.value > 1
        }
        if compute_capability not in targets:
            raise InputError(f"compute_capability must be among {list(targets)}, not {compute_capability}")
        config.num_compute_capabilities = 1
        config.set_compute_capability(targets[compute_capability], 0)
    if plugin_library is not None:
        _load_plugins(trt, Path(plugin_library).resolve())
    network = builder.create_network()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(Path(graph_path).read_bytes()):
        raise InputError(
            f"TensorRT cannot parse {graph_path}. A voxel network needs --tables, and custom nodes need "
            f"plugin_library. The first error is: {parser.get_error(0)}"
        )
    config.add_optimization_profile(_make_profile(builder, network, sizes))
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise InputError(f"TensorRT cannot build an engine from {graph_path}; it has logged the reason")
    with atomic_path(Path(engine_path)) as temporary_path:
        temporary_path.write_bytes(engine)
