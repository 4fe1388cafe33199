"""The signed axes that `up` arguments and `--up` options name."""

import torch
from torch import Tensor

UP_AXES = ("x", "-x", "y", "-y", "z", "-z")
DEFAULT_CLOUD_UP = "z"
DEFAULT_GAUSSIANS_UP = "-y"


def make_up_vector(axis: str) -> Tensor:
    """Returns the (3,) unit vector along one of `UP_AXES`."""
    return torch.eye(3)["xyz".index(axis[-1])] * (-1 if axis.startswith("-") else 1)
