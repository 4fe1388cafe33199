# @package _global_
defaults:
  - scannet_ptv3
  - override /data: nuscenes
  - override /task/schedule: one_cycle_lidar

data:
  repeats: 1
task:
  optimizer: {lr: 2e-3, weight_decay: 0.005}
  voting:
    turns: [0]
    scales: [0.9, 0.95, 1.0, 1.05, 1.1]
    flipped_scales: ${.scales}
    thin: 0.025
trainer:
  max_epochs: 50
