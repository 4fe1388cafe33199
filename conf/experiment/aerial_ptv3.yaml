# @package _global_
# Airborne LiDAR tiles: experiment=aerial_ptv3 data.root=DIR
defaults:
  - override /data: aerial
  - override /model: ptv3
  - override /task: segmentation

model:
  enc_depths: [2, 2, 2, 2]
  enc_channels: [32, 64, 128, 256]
  dec_depths: [1, 1, 1]
  dec_channels: [64, 64, 128]
  drop_path: 0.1
  bn_momentum: 0.1
task:
  voting: {scales: [1.0], flipped_scales: []}
trainer:
  max_epochs: 20
callbacks:
  checkpoints:
    monitor: val/miou
