from .base import NetworkTask as NetworkTask
from .classification import Classification as Classification
from .instances import InstanceSegmentation as InstanceSegmentation
from .labeling import LabelingTask as LabelingTask
from .registration import Registration as Registration
from .segmentation import Segmentation as Segmentation
from .splatting import Splatting as Splatting
from .task import Task as Task
