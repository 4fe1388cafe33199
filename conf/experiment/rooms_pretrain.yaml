# @package _global_
# Masked reconstruction with the model of rooms_ptv3.
defaults:
  - rooms_ptv3
  - override /task: masked_reconstruction

task:
  mask_voxels: 3
callbacks:
  checkpoints: {monitor: val/masked_mse, mode: min}
