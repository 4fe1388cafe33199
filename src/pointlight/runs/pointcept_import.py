"""Converts Pointcept's weights to a checkpoint with the settings of an experiment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torch import nn

from cuda_ops.curves import ORDERS
from pointlight.errors import InputError, add_error_context
from pointlight.interop.pointcept import (
    MissingVersionError,
    Translation,
    get_color_range,
    translate_state_dict,
)
from pointlight.io.checkpoint import write_checkpoint
from pointlight.io.torch_archive import read_state_dict, read_state_dict_and_config
from pointlight.models.heads import Classifier, EmbeddingSegmenter
from pointlight.runs.build import instantiate
from pointlight.runs.config import CONFIG_DIRECTORY, compose, get_override_value, to_stored_config
from pointlight.runs.settings import check_settings_are_used

_DATASETS_BY_CLASS_COUNT = {20: "scannet", 200: "scannet200", 13: "s3dis", 19: "kitti", 16: "nuscenes"}
_LIDAR_DATASETS = ("kitti", "nuscenes")
_UTONIA_LIDAR_SCALE = 0.2
_VERSION_HELP = (
    "--version is missing: name the Pointcept release that trained these weights. Releases compute different "
    "things from the same weights, and the file does not say which it needs. The published PTv3 checkpoints "
    "need --version 1.5.1; a run of today's Pointcept needs --version 1.7"
)


def import_pointcept_checkpoint(
    path: Path,
    version: str | None,
    overrides: list[str],
    output_path: Path,
    *,
    head_path: Path | None = None,
    dataset: str | None = None,
) -> str:
    """Writes the checkpoint, and returns a summary with the settings that had to be assumed.

    Args:
        head_path: a released linear probe for the encoder in `path`.
        dataset: see `load_pointcept`.
    """
    if output_path.exists():
        raise InputError(f"{output_path} exists already; choose another name with --out")
    state_dict, file_config = read_state_dict_and_config(path.expanduser())
    head = read_state_dict(head_path.expanduser()) if head_path else None
    with add_error_context(path, TypeError, ValueError):
        overrides = [*_translate_file_config(file_config), *overrides]
    with add_error_context("model.patch_size", ValueError):
        patch_size = int(get_override_value("model.patch_size", overrides) or 0) or None
    with add_error_context(path):
        try:
            model, translation = translate_state_dict(
                state_dict, version=version, patch_size=patch_size, dataset=dataset, head=head
            )
        except MissingVersionError as error:
            raise InputError(_VERSION_HELP) from error
    config = _compose_config(model, translation, version, overrides)
    info = _describe_matching_data(config, model, translation)
    task = instantiate(config.task, info=info)
    if version is None and translation.name == "spunet" and "color" in task.spec.features:
        raise InputError(_VERSION_HELP)
    check_settings_are_used(to_stored_config(config), task)
    with add_error_context(path, RuntimeError):
        task.model.load_state_dict(model.state_dict())
    write_checkpoint({"state_dict": task.state_dict()}, output_path, to_stored_config(config), info)

    title = f"Wrote {output_path}: {type(model.backbone).__name__}"
    title += f" as in Pointcept {version}" if version else ""
    return "\n".join([title, *_describe_assumed_settings(config, task, translation)])


def _translate_file_config(file_config: Mapping[str, Any]) -> list[str]:
    """Returns overrides for the constructor arguments in a released file that its weights do not show."""
    if set(file_config.get("stride", [2])) != {2}:
        raise InputError(f"every stride must be 2, not {file_config['stride']}")
    overrides = []
    if patch_sizes := set(file_config.get("enc_patch_size", ())):
        if len(patch_sizes) > 1:
            raise InputError(f"all stages must share one patch size, not {file_config['enc_patch_size']}")
        overrides.append(f"model.patch_size={int(patch_sizes.pop())}")
    if orders := file_config.get("order"):
        orders = [orders] if isinstance(orders, str) else list(orders)
        if not set(orders) <= set(ORDERS):
            raise InputError(f"every order must be among {list(ORDERS)}, not {orders}")
        overrides.append(f"model.orders=[{','.join(orders)}]")
    return overrides


def _select_default_experiment(model: nn.Module, translation: Translation) -> str:
    if isinstance(model, Classifier):
        return "modelnet_ptv3_published"
    class_count = translation.class_count or 20
    if class_count not in _DATASETS_BY_CLASS_COUNT:
        raise InputError(
            f"no known data set has {class_count} classes. Describe yours, for example with "
            "experiment=folder_ptv3 'data.classes=[ground,tree]' 'data.features=[color,normal]'"
        )
    dataset = _DATASETS_BY_CLASS_COUNT[class_count]
    experiment = f"{dataset}_{translation.name}"
    return experiment if (CONFIG_DIRECTORY / f"experiment/{experiment}.yaml").exists() else f"{dataset}_ptv3"


def _compose_config(
    model: nn.Module, translation: Translation, version: str | None, overrides: list[str]
) -> DictConfig:
    """Returns the config of a run that would have trained `model`."""
    experiment = get_override_value("experiment", overrides) or _select_default_experiment(model, translation)
    inferred = [f"experiment={experiment}", f"model={translation.name}", "weights=null"]
    inferred += [
        f"++model.{key}={value}" for key, value in translation.arguments.items() if key != "in_channels"
    ]
    inferred += [f"model.attention.{key}={value}" for key, value in translation.rotary_arguments.items()]
    if translation.name in ("sonata", "utonia") and translation.arguments["in_channels"] == 9:
        inferred.append("++data.features=[coord,color,normal]")
    if translation.name == "utonia" and experiment.startswith(_LIDAR_DATASETS):
        inferred.append(f"model.coord_scale={_UTONIA_LIDAR_SCALE}")
    if translation.class_count is None or isinstance(model, EmbeddingSegmenter):
        inferred.append(f"task.head._target_=pointlight.models.{type(model).__name__}")
    if isinstance(model, EmbeddingSegmenter):
        inferred.append(f"++task.head.embedding_channels={model.head.out_features}")
    if version is not None and not isinstance(model, Classifier):
        inferred.append(f"++data.color_range={list(get_color_range(version))}")
    return compose([*inferred, *overrides])


def _describe_matching_data(config: DictConfig, model: nn.Module, translation: Translation) -> dict[str, Any]:
    """Returns the DataModule's description, after checking that it fits the weights."""
    data = instantiate(config.data)
    if not config.data.get("root") and isinstance(model, Classifier):
        raise InputError("a classifier's class names come from its data set: pass data.root=DIR")
    info = data.describe()
    in_channels = translation.arguments["in_channels"]
    if data.spec.channels != in_channels:
        raise InputError(
            f"the weights take {in_channels} features, but {data.spec.features} make {data.spec.channels}. "
            "Set data.features to the run's feat_keys, in their order"
        )
    if translation.class_count not in (None, len(info["classes"])):
        raise InputError(
            f"the weights have {translation.class_count} classes, but the data has {len(info['classes'])}"
        )
    return info


def _describe_assumed_settings(config: DictConfig, task: Any, translation: Translation) -> list[str]:
    spec = task.spec
    lines = ["The weights do not hold these settings, so check them against the run's config.py:"]
    if translation.class_count is not None:
        lines.append(f"  classes     the {len(task.classes)} of experiment={config.groups.experiment}")
    lines.append(f"  features    {', '.join(spec.features)}")
    if "color" in spec.features:
        lines.append(f"  colors      from {spec.color_range[0]:g} to {spec.color_range[1]:g}")
    lines.append(f"  grid size   {spec.grid_size}")
    if "coord_scale" in config.model:
        lines.append(f"  coordinates times {config.model.coord_scale}, after voxelization")
    if "patch_size" in config.model:
        lines.append(
            f"  attention   patches of {config.model.patch_size} along {', '.join(config.model.orders)}"
        )
    return lines
