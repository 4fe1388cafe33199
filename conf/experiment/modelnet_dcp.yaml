# @package _global_
# The published recipe of DCP-v2.
defaults:
  - override /data: modelnet40_pairs
  - override /model: dcp
  - override /task: registration
  - override /task/schedule: multi_step # at epochs 75, 150 and 200

trainer:
  max_epochs: 250
callbacks:
  checkpoints:
    monitor: val/rotation_mae
    mode: min
