# @package _global_
# Fine-tunes the released encoder with a new decoder. weights=null trains from scratch.
defaults:
  - scannet_ptv3
  - override /model: sonata

weights: sonata
data:
  batch_size: 24
  features: [coord, color, normal]
  augment:
    dropout: {p: 1.0}
task:
  optimizer: {lr: 2e-3, weight_decay: 0.02}
trainer:
  gradient_clip_val: 3.0
