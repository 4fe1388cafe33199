# @package _global_
defaults:
  - override /data: modelnet40
  - override /model: ptv3
  - override /task: classification

model:
  dec_depths: []
trainer:
  max_epochs: 300
callbacks:
  checkpoints:
    monitor: val/accuracy
