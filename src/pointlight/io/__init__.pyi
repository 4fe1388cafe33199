from .points import read_points as read_points
from .points.writing import write_points as write_points
from .scenes import read_scene as read_scene
from .splats import read_gaussians as read_gaussians
from .splats import write_gaussians as write_gaussians
