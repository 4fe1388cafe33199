# @package _global_
defaults:
  - kitti_ptv3
  - override /model: ptv2

data:
  batch_size: 8
  after_grid:
    crop: {_target_: pointlight.data.transforms.SphereCrop, max_points: 120000, ratio: 0.8}
model:
  grid_sizes: [0.15, 0.375, 0.9375, 2.34375]
