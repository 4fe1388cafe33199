# @package _global_
defaults:
  - scannet_ptv3
  - override /model: spunet
  - override /task/schedule: one_cycle_spunet

data:
  after_grid:
    crop: {max_points: 100000}
task:
  losses:
    lovasz: {weight: 0.0}
  optimizer: {_target_: torch.optim.SGD, lr: 0.05, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
