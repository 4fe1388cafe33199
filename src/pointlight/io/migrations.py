"""Upgrades checkpoints and configs of earlier format versions on reading. Nothing else knows an old name.

Version 2 names classes by their package, and keeps the config's references where version 1 held copies.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from pointlight.errors import InputError

FORMAT_VERSION = 2

_CLASS_PATHS_V1 = {
    "pointlight.callbacks.checkpoints.Checkpoints": "pointlight.callbacks.RunCheckpoint",
    "pointlight.callbacks.clouds.CloudPictures": "pointlight.callbacks.PredictionVisualizer",
    "pointlight.callbacks.confusion.ConfusionPicture": "pointlight.callbacks.ConfusionMatrixLogger",
    "pointlight.callbacks.densification.Densification": "pointlight.callbacks.Densification",
    "pointlight.callbacks.instances.InstanceSubmission": "pointlight.callbacks.InstanceSubmission",
    "pointlight.callbacks.loggers.Csv": "pointlight.runs.ResumableCSVLogger",
    "pointlight.callbacks.loggers.Wandb": "pointlight.runs.ResumableWandbLogger",
    "pointlight.callbacks.precise.PreciseTest": "pointlight.callbacks.PreciseTest",
    "pointlight.callbacks.progress.Progress": "pointlight.callbacks.StepProgressBar",
    "pointlight.callbacks.snapshots.Snapshots": "pointlight.callbacks.GaussianExporter",
    "pointlight.callbacks.timing.Timing": "pointlight.callbacks.StepTimer",
    "pointlight.callbacks.trace.Trace": "pointlight.callbacks.TraceProfiler",
    "pointlight.callbacks.viewer.live.BrowserViewer": "pointlight.callbacks.BrowserViewer",
    "pointlight.callbacks.viewer.live.SibrViewer": "pointlight.callbacks.SibrViewer",
    "pointlight.data.demo_scene.DemoScene": "pointlight.data.DemoSceneDataModule",
    "pointlight.data.modelnet.ModelNet40": "pointlight.data.ModelNet40DataModule",
    "pointlight.data.pairs.ModelNet40Pairs": "pointlight.data.ModelNet40Pairs",
    "pointlight.data.scans.folder.ScanFolder": "pointlight.data.ScanDirectoryDataModule",
    "pointlight.data.scans.kitti.SemanticKITTI": "pointlight.data.SemanticKITTIDataModule",
    "pointlight.data.scans.nuscenes.NuScenes": "pointlight.data.NuScenesDataModule",
    "pointlight.data.scans.rooms.Rooms": "pointlight.data.SyntheticRoomsDataModule",
    "pointlight.data.scans.s3dis.S3DIS": "pointlight.data.S3DISDataModule",
    "pointlight.data.scans.scannet.ScanNet": "pointlight.data.ScanNetDataModule",
    "pointlight.data.scenes.CameraScene": "pointlight.data.PosedImageDataModule",
    "pointlight.data.shapes.Shapes": "pointlight.data.SyntheticShapesDataModule",
    "pointlight.models.dcp.DCP": "pointlight.models.DCP",
    "pointlight.models.heads.Classifier": "pointlight.models.Classifier",
    "pointlight.models.heads.Segmenter": "pointlight.models.Segmenter",
    "pointlight.models.losses.CrossEntropy": "pointlight.models.CrossEntropy",
    "pointlight.models.losses.Lovasz": "pointlight.models.Lovasz",
    "pointlight.models.losses.Dice": "pointlight.models.Dice",
    "pointlight.models.losses.Focal": "pointlight.models.Focal",
    "pointlight.models.lpips.LPIPS": "pointlight.models.LPIPS",
    "pointlight.models.oacnns.OACNNs": "pointlight.models.OACNNs",
    "pointlight.models.pointgroup.PointGroup": "pointlight.models.PointGroup",
    "pointlight.models.pointnet2.PointNet2": "pointlight.models.PointNet2",
    "pointlight.models.ptv2.PointTransformerV2": "pointlight.models.PointTransformerV2",
    "pointlight.models.ptv3.PointTransformerV3": "pointlight.models.PointTransformerV3",
    "pointlight.models.spunet.SpUNet": "pointlight.models.SpUNet",
    "pointlight.tasks.classification.Classification": "pointlight.tasks.Classification",
    "pointlight.tasks.instances.InstanceSegmentation": "pointlight.tasks.InstanceSegmentation",
    "pointlight.tasks.registration.Registration": "pointlight.tasks.Registration",
    "pointlight.tasks.schedules.OneCycle": "pointlight.models.OneCycleLR",
    "pointlight.tasks.schedules.Polynomial": "pointlight.models.PolynomialLR",
    "pointlight.tasks.schedules.Drops": "pointlight.models.MultiStepLR",
    "pointlight.tasks.segmentation.Segmentation": "pointlight.tasks.Segmentation",
    "pointlight.tasks.splatting.Splatting": "pointlight.tasks.Splatting",
    "pointlight.tasks.voting.Voting": "pointlight.data.Voting",
    "pointlight.callbacks.position.Position": "pointlight.callbacks.resume_state.ResumeState",
}
_ARGUMENT_NAMES_V1 = {
    "pointlight.models.MultiStepLR": {"shares": "fractions"},
    "pointlight.models.PointNet2": {"centres": "centers"},
}
_SPLATTING_RATES_V1 = (
    "means",
    "log_scales",
    "quats",
    "opacity_logits",
    "sh_dc",
    "sh_rest",
    "exposures",
    "poses",
)
_REFERENCES_V1 = {
    "task.backbone": "model",
    "task.model": "model",
    "callbacks.densification.strategy": "strategy",
    "task.seed": "seed",
    "data.seed": "seed",
    "data.augment.clamp.bounds": "data.bounds",
}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Upgrades a checkpoint in place. Its metadata gains `unmigrated_config`, the config as written."""
    metadata = checkpoint["pointlight"]
    renames = (_CLASS_PATHS_V1 if metadata["version"] == 1 else {}) | get_user_renames()
    metadata["unmigrated_config"] = metadata["config"]
    metadata["config"] = migrate_config(metadata["config"], metadata["version"])
    metadata["version"] = FORMAT_VERSION
    if isinstance(states := checkpoint.get("callbacks"), dict):  # Lightning keys them by class name.
        class_names = {old.rpartition(".")[2]: new.rpartition(".")[2] for old, new in renames.items()}
        checkpoint["callbacks"] = {class_names.get(key, key): state for key, state in states.items()}


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns a copy of a config of format `version` in the current format, with the user's renames."""
    if version > FORMAT_VERSION:
        raise InputError(f"format {version} needs a newer pointlight (this one reads {FORMAT_VERSION})")
    if version == 1:
        config = _rename_targets(config, _CLASS_PATHS_V1, _ARGUMENT_NAMES_V1)
        _restore_references(config)
        _reset_ignored_settings(config)
    return _rename_targets(config, get_user_renames(), {})


def get_user_renames() -> dict[str, str]:
    """Parses `POINTLIGHT_RENAME`: `OLD=NEW` pairs of classes, modules or packages, separated by commas."""
    renames = {}
    for pair in filter(None, map(str.strip, os.environ.get("POINTLIGHT_RENAME", "").split(","))):
        if not (match := re.fullmatch(r"([\w.]+)=([\w.]+)", pair)):
            raise InputError(f"POINTLIGHT_RENAME must list OLD.PATH=NEW.PATH pairs, not {pair!r}")
        renames[match[1]] = match[2]
    return renames


def _rename_targets(node: Any, paths: Mapping[str, str], arguments: Mapping[str, Mapping[str, str]]) -> Any:
    if isinstance(node, list):
        return [_rename_targets(child, paths, arguments) for child in node]
    if not isinstance(node, dict):
        return node
    node = {key: _rename_targets(child, paths, arguments) for key, child in node.items()}
    if not isinstance(target := node.get("_target_"), str):
        return node
    if prefixes := [path for path in paths if f"{target}.".startswith(f"{path}.")]:
        prefix = max(prefixes, key=len)
        node["_target_"] = target = paths[prefix] + target.removeprefix(prefix)
    return {arguments.get(target, {}).get(key, key): child for key, child in node.items()}


def _restore_references(config: dict[str, Any]) -> None:
    """Replaces the copies of a version 1 config with references.

    A copy differs from its source if an override changed only one of them. The run was built from the copy,
    so its value is the one to keep.
    """
    referenced_keys = set()
    for key, source_key in _REFERENCES_V1.items():
        parent, name = _find_parent(config, key)
        source_parent, source_name = _find_parent(config, source_key)
        if name not in parent or source_name not in source_parent:
            continue
        if source_key not in referenced_keys and "." not in source_key:
            source_parent[source_name] = parent[name]
        if source_parent[source_name] == parent[name]:
            parent[name] = f"${{{source_key}}}"
            referenced_keys.add(source_key)


def _reset_ignored_settings(config: dict[str, Any]) -> None:
    """Replaces the values that version 1 ignored, and that are now applied or refused, with those it used."""
    data, _ = _find_parent(config, "data._target_")
    data_class = str(data.get("_target_")).removeprefix("pointlight.data.")
    if data.get("eval_batch_size") == 0:
        data["eval_batch_size"] = None
    if data.get("val_fraction") and data.get("val_split"):
        data["val_split"] = "val"
    if data_class == "ScanDirectoryDataModule":
        data.update(train_split=data.get("train_split", "train"), val_split="auto", test_split="auto")
    elif data_class in ("SemanticKITTIDataModule", "NuScenesDataModule"):
        data["instances"] = False
    elif data_class == "PosedImageDataModule":
        data["use_listed_test_images"] = None if data.get("test_every") in (0, 8, None) else True

    task, _ = _find_parent(config, "task._target_")
    if task.get("_target_") == "pointlight.tasks.Splatting":
        trainer, _ = _find_parent(config, "trainer.precision")
        trainer["precision"] = "32-true"
        task["rates"] = {name: rate for name, rate in task["rates"].items() if name in _SPLATTING_RATES_V1}
        exporter, _ = _find_parent(config, "callbacks.snapshots.save_at")
        if exporter.get("save_at") and (trainer.get("max_steps") or 0) > 0:
            exporter["save_at"] = [step for step in exporter["save_at"] if step <= trainer["max_steps"]]


def _find_parent(config: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Returns the dict that would hold the dotted `key`, or an empty one, and the key's last part."""
    *sections, name = key.split(".")
    for section in sections:
        config = child if isinstance(child := config.get(section), dict) else {}
    return config, name
