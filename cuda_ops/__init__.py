"""Point-cloud and splatting operators for CPU and CUDA tensors. Needs only torch."""

from cuda_ops import dense
from cuda_ops.adam import Adam
from cuda_ops.attention import patch_attention
from cuda_ops.batch_norm import batch_norm
from cuda_ops.cell_context import cell_context
from cuda_ops.clustering import cluster
from cuda_ops.convolution import sparse_conv
from cuda_ops.curves import encode_curve
from cuda_ops.edge_norm import norm_relu_max
from cuda_ops.edges import (
    aggregate,
    attention_fusion,
    attention_relation,
    group,
    interpolate,
    relative_positions,
    subtract,
)
from cuda_ops.fps import farthest_point_sample
from cuda_ops.layer_norm import add_layer_norm
from cuda_ops.linear import linear
from cuda_ops.neighbors import ball_query, knn
from cuda_ops.photometric import photometric_loss, ssim
from cuda_ops.plan import build_plan
from cuda_ops.pooling import pool, unpool
from cuda_ops.procrustes import nearest_rotation
from cuda_ops.rasterizer import (
    Rendering,
    Splats,
    Training,
    Viewpoint,
    mark_visible,
    rasterize,
    sum_pixel_maps,
)
from cuda_ops.voxels import grid_sample, voxel_pyramid

__all__ = [
    "Adam",
    "Rendering",
    "Splats",
    "Training",
    "Viewpoint",
    "add_layer_norm",
    "aggregate",
    "attention_fusion",
    "attention_relation",
    "ball_query",
    "batch_norm",
    "build_plan",
    "cell_context",
    "cluster",
    "dense",
    "encode_curve",
    "farthest_point_sample",
    "grid_sample",
    "group",
    "interpolate",
    "knn",
    "linear",
    "mark_visible",
    "nearest_rotation",
    "norm_relu_max",
    "patch_attention",
    "photometric_loss",
    "pool",
    "rasterize",
    "relative_positions",
    "sparse_conv",
    "ssim",
    "subtract",
    "sum_pixel_maps",
    "unpool",
    "voxel_pyramid",
]
