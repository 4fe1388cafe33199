defaults:
  - folder
  - _self_

_target_: pointlight.data.AerialDataModule
grid_size: auto # from the training tiles' point density
crop_size: auto # 160 voxels
min_crops: 120
batch_size: 4
num_workers: 4
ignore: [-1, 7, 18] # low and high noise
features: [height_above_ground, intensity, return_number, number_of_returns, local_shape]
augment:
  rotate: {z: 180, x: 0, y: 0, p: 1.0}
  elastic: null
  contrast: null
  color_shift: null
  color_jitter: null
after_grid:
  crop: null
  mix: null
