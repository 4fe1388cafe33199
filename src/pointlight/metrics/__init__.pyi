from .average_precision import AveragePrecision as AveragePrecision
from .images import compute_image_metrics as compute_image_metrics
from .pose_errors import PoseErrors as PoseErrors
