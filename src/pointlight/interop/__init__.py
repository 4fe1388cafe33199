"""Import of other programs' checkpoints, and ONNX export."""

from pointlight.interop.pointcept import load_pointcept

__all__ = [
    "load_pointcept",
]
