"""Augmentation: callables from `PointBatch` to `PointBatch` that run on the batch's device.

Parameters are sampled per cloud, on the host, and uploaded together: arithmetic on a few numbers costs less
there than a kernel launch. All random draws use torch's default generators.
"""

from collections.abc import Callable

from pointlight.data.transforms.color import AutoContrast, ColorJitter, ColorShift
from pointlight.data.transforms.elastic import ElasticDistortion
from pointlight.data.transforms.geometry import Center, Clamp, Flip, Jitter, Rotate, Scale, Shift
from pointlight.data.transforms.selection import CutMix, Dropout, Mix3D, PointBudget, SphereCrop
from pointlight.structures import PointBatch

Transform = Callable[[PointBatch], PointBatch]

__all__ = [
    "AutoContrast",
    "Center",
    "Clamp",
    "ColorJitter",
    "ColorShift",
    "CutMix",
    "Dropout",
    "ElasticDistortion",
    "Flip",
    "Jitter",
    "Mix3D",
    "PointBudget",
    "Rotate",
    "Scale",
    "Shift",
    "SphereCrop",
    "Transform",
]
