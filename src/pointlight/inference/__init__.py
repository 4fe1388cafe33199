"""From a file or a point cloud to a result: the one path for the command line and for Python."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
