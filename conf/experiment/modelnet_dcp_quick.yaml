# @package _global_
# DCP-v2 in seconds: centred clouds, a loss on the matches themselves, and one cycle of the rate.
defaults:
  - override /data: modelnet40_pairs
  - override /model: dcp
  - override /task: registration
  - override /task/schedule: one_cycle_dcp

data:
  batch_size: 16
  eval_batch_size: 64
model:
  centre: true
task:
  match_weight: 1.0
  optimizer:
    lr: 3e-3
    weight_decay: 0.0
trainer:
  max_epochs: 1
callbacks:
  checkpoints:
    monitor: val/rotation_mae
    mode: min
