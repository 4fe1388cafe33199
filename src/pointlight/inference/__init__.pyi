from .features import extract_features as extract_features
from .files import predict_files as predict_files
from .options import PredictOptions as PredictOptions
from .pairs import align_clouds as align_clouds
from .probabilities import predict_probabilities as predict_probabilities
from .scans import find_objects as find_objects
from .scans import label_cloud as label_cloud
from .splat_meshing import extract_mesh as extract_mesh
