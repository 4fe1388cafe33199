"""Containers of named tensors, with no behavior beyond geometry."""

from pointlight.structures.camera import Camera
from pointlight.structures.gaussians import Gaussians
from pointlight.structures.input_spec import InputSpec
from pointlight.structures.instances import Instances
from pointlight.structures.point_batch import PointBatch
from pointlight.structures.point_cloud import PointCloud
from pointlight.structures.rigid import Pair, Rigid
from pointlight.structures.scene import Frame, Scene
from pointlight.structures.view import View

__all__ = [
    "Camera",
    "Frame",
    "Gaussians",
    "InputSpec",
    "Instances",
    "Pair",
    "PointBatch",
    "PointCloud",
    "Rigid",
    "Scene",
    "View",
]
