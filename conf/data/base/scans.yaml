# @package data
# The settings common to all scan data sets: the LiDAR recipe, which the indoor recipe extends.
batch_size: 12
eval_batch_size: 1
val_fraction: 0.0
repeats: 1
num_workers: 2
seed: ${seed}
color_range: [0.0, 1.0]
bounds: null
instances: false
max_raw_points: 25_000_000 # in one device's training batch, before grid sampling
augment:
  dropout: null
  rotate: {_target_: pointlight.data.transforms.Rotate, z: 180, p: 0.5}
  clamp: {_target_: pointlight.data.transforms.Clamp, bounds: "${data.bounds}"}
  scale: {_target_: pointlight.data.transforms.Scale, low: 0.9, high: 1.1}
  flip: {_target_: pointlight.data.transforms.Flip, axes: xy, p: 0.5}
  jitter: {_target_: pointlight.data.transforms.Jitter, sigma: 0.005, clip: 0.02}
after_grid:
  crop: null
  budget: {_target_: pointlight.data.transforms.PointBudget, max_points: null} # voxels in one device's batch
  center: null
  mix: {_target_: pointlight.data.transforms.Mix3D, p: 0.8}
