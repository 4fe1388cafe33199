"""Conversion of Pointcept's state dicts to pointlight models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pointlight.errors import InputError
from pointlight.interop.ppt import select_ppt_dataset
from pointlight.models.heads import Classifier, EmbeddingSegmenter, FeatureExtractor, Segmenter
from pointlight.models.litept import LitePT
from pointlight.models.ptv3 import PointTransformerV3, compute_bias_range
from pointlight.models.rotary import RotaryAttention
from pointlight.models.sonata import Sonata, Utonia
from pointlight.models.spunet import SpUNet

_PTV3_KEY_REPLACEMENTS = {
    r"embedding\.stem\.(conv|linear)": "encoder.0.entry",
    r"embedding\.stem\.norm": "encoder.0.norm",
    r"enc\.enc(\d+)": r"encoder.\1",
    r"dec\.dec(\d+)": r"decoder.\1",
    r"down\.proj": "entry",
    r"down\.norm\.0": "norm",
    r"up\.proj_skip": "skip",
    r"up\.proj": "up",
    r"block(\d+)": r"blocks.\1",
    r"(cpe|conv)\.0": "conv",
    r"(cpe|conv)\.1": "conv_proj",
    r"(cpe|conv)\.2": "conv_norm",
    r"norm0\.0": "input_norm",
    r"norm1\.0": "attention_norm",
    r"norm2\.0": "mlp_norm",
    r"attn": "attention",
    r"rpe\.rpe_table": "bias_table",
    r"mlp\.0\.fc1": "mlp.0",
    r"mlp\.0\.fc2": "mlp.2",
    r"(seg|cls|proj)_head": "head",
}
_SPUNET_KEY_REPLACEMENTS = {
    r"conv_input\.0": "stem.conv",
    r"conv_input\.1": "stem.norm",
    r"down\.(\d+)\.0": r"encoder.\1.entry.conv",
    r"down\.(\d+)\.1": r"encoder.\1.entry.norm",
    r"up\.(\d+)\.0": r"decoder.\1.entry.conv",
    r"up\.(\d+)\.1": r"decoder.\1.entry.norm",
    r"(enc|dec)\.(\d+)\.block(\d+)": r"\1oder.\2.units.\3",
    r"conv1": "first.conv",
    r"bn1": "first.norm",
    r"conv2": "second.conv",
    r"bn2": "second.norm",
    r"proj": "shortcut",
    r"backbone\.final": "head",
}
_PATCH_SIZE_CANDIDATES = [2**exponent for exponent in range(4, 14)]
_BACKBONE_CLASSES: dict[str, type[nn.Module]] = {
    "ptv3": PointTransformerV3,
    "sonata": Sonata,
    "utonia": Utonia,
    "litept": LitePT,
    "spunet": SpUNet,
}
_LITEPT_HEAD_CHANNELS = 18


class MissingVersionError(InputError):
    """The weights' outputs depend on the Pointcept release, and none was given."""


@dataclass(frozen=True)
class Translation:
    """A converted model.

    Attributes:
        name: the backbone's option in the config group `model`.
        arguments: the backbone's constructor arguments.
        state: the model's state dict.
        rotary_arguments: the arguments of the backbone's `RotaryAttention` that the weights determine.
    """

    name: str
    arguments: dict[str, Any]
    state: dict[str, Tensor]
    rotary_arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def class_count(self) -> int | None:
        """The number of logits, or None for weights without a head."""
        keys = ("class_embedding", "head.weight", "head.8.weight")
        return next((len(self.state[key]) for key in keys if key in self.state), None)

    def build_model(self) -> nn.Module:
        arguments = dict(self.arguments)
        if self.rotary_arguments:
            arguments["attention"] = partial(RotaryAttention, **self.rotary_arguments)
        backbone = _BACKBONE_CLASSES[self.name](**arguments)
        model: nn.Module
        if self.class_count is None:
            model = FeatureExtractor(backbone)
        elif "class_embedding" in self.state:
            model = EmbeddingSegmenter(backbone, *self.state["class_embedding"].shape)
        else:
            model = (Segmenter if "head.weight" in self.state else Classifier)(backbone, self.class_count)
        model.load_state_dict(self.state)
        return model.eval()


def load_pointcept(
    state_dict: Mapping[str, Any],
    *,
    version: str | None = None,
    patch_size: int = 1024,
    dataset: str | None = None,
    head: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Returns a model in evaluation mode that maps a `PointBatch` to the same logits as Pointcept's.

    Without a head in the weights, the model returns its backbone's `extract_features`. It takes coordinates
    and features as they are, without the scaling of Utonia's recipes.

    The architecture is inferred from the weights' names and shapes. As in every published configuration,
    strides are assumed to be 2, and heads 16 channels wide (LitePT's 18) unless a position bias table or
    rotary frequencies give another width.

    Args:
        state_dict: the weights of a `PT-v3m1`, `PT-v3m2`, `PT-v3m3`, `LitePT-v1` or `SpUNet-v1m1`, or a
            checkpoint that holds them under `state_dict`. Of a pre-training checkpoint, the student is read.
        version: for `PT-v3m1`, the Pointcept release that trained it, such as "1.5.1" (the published weights)
            or "1.7". Releases compute different outputs from the same weights, which do not record the
            release. Colors in `feat` must be scaled to `get_color_range(version)`.
        patch_size: the patch size that the network was trained with.
        dataset: for a `PPT-v1m1` checkpoint, whose norms and classes to take: scannet, s3dis or structured3d.
        head: the weights of a released linear probe, to put on an encoder.
    """
    return translate_state_dict(
        state_dict, version=version, patch_size=patch_size, dataset=dataset, head=head
    )[0]


def translate_state_dict(
    state_dict: Mapping[str, Any],
    *,
    version: str | None = None,
    patch_size: int | None = None,
    dataset: str | None = None,
    head: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, Translation]:
    """Returns the model of `load_pointcept`, and its translation.

    `patch_size` defaults to the power of two that matches the position bias table, or to 1024 without one.
    """
    release = None if version is None else _parse_version(version)
    state = _normalize_keys(state_dict)
    if head is not None:
        head_state = _normalize_keys(head)
        if set(head_state) != {"seg_head.weight", "seg_head.bias"}:
            raise InputError("the head must hold only seg_head.weight and seg_head.bias")
        state |= head_state
    try:
        state = select_ppt_dataset(state, dataset)
        name = _identify_backbone(state)
        if name == "spunet":
            translation = _translate_spunet(state)
        else:
            translation = _translate_transformer(name, state, release, patch_size)
        return translation.build_model(), translation
    except InputError:
        raise
    except (LookupError, RuntimeError, ValueError) as error:
        raise InputError(
            "these weights are not those of a plain PT-v3m1, PT-v3m2, PT-v3m3, LitePT-v1 or SpUNet-v1m1: "
            f"{str(error)[:400]}"
        ) from error


def _normalize_keys(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors under the names of a segmenter: `backbone.` and the head's."""
    state = {
        key.removeprefix("module."): value for key, value in checkpoint.get("state_dict", checkpoint).items()
    }
    if any(key.startswith("student.backbone.") for key in state):
        return {
            key.removeprefix("student."): value
            for key, value in state.items()
            if key.startswith("student.backbone.")
        }
    if any(key.startswith("embedding.stem.") for key in state):
        return {f"backbone.{key}": value for key, value in state.items()}
    return state


def _identify_backbone(state: Mapping[str, Tensor]) -> str:
    if "backbone.embedding.stem.linear.weight" in state:
        return "utonia" if any(key.endswith(".rope.inv_freq") for key in state) else "sonata"
    if "backbone.embedding.stem.conv.weight" in state:
        return "ptv3" if any(".cpe." in key for key in state) else "litept"
    if "backbone.conv_input.0.weight" in state:
        return "spunet"
    if "seg_head.weight" in state and len(state) == 2:
        raise InputError("these weights are only a linear probe's head; give it as the head of its encoder")
    raise InputError("these are not the weights of a Pointcept PTv3, Sonata, Utonia, LitePT or SpUNet")


def get_color_range(version: str) -> tuple[float, float]:
    """Returns the feature values of black and white in the Pointcept release `version`."""
    return (-1.0, 1.0) if _parse_version(version) < (1, 6, 0) else (0.0, 1.0)


def _parse_version(version: str) -> tuple[int, ...]:
    """Returns (major, minor, patch), such as (1, 7, 0) for "v1.7"."""
    if not re.fullmatch(r"v?\d+\.\d+(\.\d+)?", str(version)):
        raise InputError(f'version must be a Pointcept release such as "1.5.1" or "1.7", not {version!r}')
    return (*map(int, re.findall(r"\d+", str(version))), 0)[:3]


def _translate_key(key: str, replacements: Mapping[str, str]) -> str:
    for pattern, replacement in replacements.items():
        key = re.sub(rf"\b{pattern}\b", replacement, key)
    return key


def _infer_stage_arguments(
    state: Mapping[str, Tensor], block_pattern: str, width_pattern: str
) -> dict[str, list[int]]:
    """Returns the depths and widths of the stages.

    Within a stage, `block_pattern` matches one key of each block, and `width_pattern` one bias vector.
    """
    arguments = {}
    for prefix in ("enc", "dec"):
        stage_pattern = rf"backbone\.{prefix}oder\.(\d+)\."
        block_stages = [
            int(match[1]) for key in state if (match := re.fullmatch(stage_pattern + block_pattern, key))
        ]
        widths = {
            int(match[1]): len(value)
            for key, value in state.items()
            if (match := re.fullmatch(stage_pattern + width_pattern, key))
        }
        arguments[f"{prefix}_depths"] = [block_stages.count(index) for index in range(len(widths))]
        arguments[f"{prefix}_channels"] = [widths[index] for index in range(len(widths))]
    return arguments


def _match_patch_size(table_length: int, patch_size: int | None) -> int:
    """Returns `patch_size`, or by default the power of two, whose bias table has `table_length` entries."""
    for candidate in _PATCH_SIZE_CANDIDATES if patch_size is None else [patch_size]:
        if candidate > 0 and table_length == 2 * compute_bias_range(candidate) + 1:
            return candidate
    description = "a power of two as its patch size" if patch_size is None else f"patch_size={patch_size}"
    raise InputError(f"the position bias in these weights was not trained with {description}")


def _translate_transformer(
    name: str, pointcept_state: Mapping[str, Tensor], release: tuple[int, ...] | None, patch_size: int | None
) -> Translation:
    state = {_translate_key(key, _PTV3_KEY_REPLACEMENTS): value for key, value in pointcept_state.items()}
    state.pop("backbone.embedding.mask_token", None)  # only pre-training uses it
    arguments: dict[str, Any] = {
        "in_channels": state["backbone.encoder.0.entry.weight"].shape[-1],
        **_infer_stage_arguments(state, r"blocks\.\d+\.(conv|input_norm)\.bias", r"(norm|up\.1)\.bias"),
        "patch_size": 1024 if patch_size is None else patch_size,
    }
    if mlp_weights := [value for key, value in state.items() if key.endswith(".mlp.0.weight")]:
        arguments["mlp_ratio"] = mlp_weights[0].shape[0] / mlp_weights[0].shape[1]
    rotary_arguments: dict[str, Any] = {}
    if name == "ptv3":
        arguments |= _translate_ptv3(state, release, patch_size)
    elif name == "utonia":
        frequencies, *_ = [state.pop(key) for key in list(state) if key.endswith(".rope.inv_freq")]
        arguments["head_channels"] = 6 * len(frequencies)
        base = float(frequencies[1]) ** -len(frequencies)
        rotary_arguments = {"base": float(f"{base:.4g}"), "axis_jitter": 1.1, "scale_jitter": 1.2}
        _interleave_rotary_pairs(state, arguments["head_channels"])
    elif name == "litept":
        arguments["conv_stages"] = sum(
            bool(re.search(r"encoder\.\d+\.blocks\.0\.conv\.bias", key)) for key in state
        )
        _interleave_rotary_pairs(state, _LITEPT_HEAD_CHANNELS)
    return Translation(name, arguments, state, rotary_arguments)


def _translate_ptv3(
    state: dict[str, Tensor], release: tuple[int, ...] | None, patch_size: int | None
) -> dict[str, Any]:
    """Splits the position bias tables in `state` by axis. Returns the arguments that only `PT-v3m1` has."""
    if release is None:
        raise MissingVersionError("a PT-v3m1 needs the version of Pointcept that trained it")
    arguments: dict[str, Any] = {
        "conv_reads_mlp": release < (1, 5, 2),
        "depth_margin": int(release >= (1, 6, 0)),
    }
    for key, value in state.items():
        if key.endswith("bias_table"):
            state[key] = value.unflatten(0, (3, -1))
    bias_table = state.get("backbone.encoder.0.blocks.0.attention.bias_table")
    if bias_table is not None:
        arguments |= {
            "position_bias": True,
            "patch_size": _match_patch_size(bias_table.shape[1], patch_size),
            "head_channels": len(state["backbone.encoder.0.norm.bias"]) // bias_table.shape[2],
        }
    return arguments


def _interleave_rotary_pairs(state: dict[str, Tensor], head_channels: int) -> None:
    """Reorders the query and key channels in `state`, which does not change their dot products.

    Pointcept pairs the first half of an axis's channels with the second. `Rotary` pairs adjacent channels.
    """
    for key, value in state.items():
        if ".attention.qkv." in key:
            rotated, values = value.tensor_split([2 * len(value) // 3])
            rotated = rotated.unflatten(0, (-1, 2, head_channels // 6)).transpose(1, 2).flatten(0, 2)
            state[key] = torch.cat([rotated, values])


def _translate_spunet(pointcept_state: Mapping[str, Tensor]) -> Translation:
    state = {_translate_key(key, _SPUNET_KEY_REPLACEMENTS): value for key, value in pointcept_state.items()}
    for key, value in state.items():
        if value.shape[1:-1] == (1, 1, 1):  # spconv reads a size-1 kernel's memory as (in, out)
            state[key] = value.reshape(-1, len(value)).T.contiguous()
    stem_weight = state["backbone.stem.conv.weight"]
    arguments = {"in_channels": stem_weight.shape[-1], "base_channels": len(stem_weight)}
    stage_arguments = _infer_stage_arguments(state, r"units\.\d+\.first\.norm\.bias", r"entry\.norm\.bias")
    return Translation("spunet", arguments | stage_arguments, state)
