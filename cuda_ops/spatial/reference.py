"""The distance that determines every index: float32, with each operation rounded separately."""

from torch import Tensor


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """Returns the squared distance between broadcastable (..., 3) positions."""
    x, y, z = (a[..., axis] - b[..., axis] for axis in range(3))
    return x * x + y * y + z * z
