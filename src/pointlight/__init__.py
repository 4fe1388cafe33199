"""A PyTorch Lightning research template for point clouds and Gaussian splatting."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first access, so `import pointlight` is fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
