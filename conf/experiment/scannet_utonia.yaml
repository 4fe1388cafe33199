# @package _global_
# Fine-tunes the released encoder with a new decoder. weights=null trains from scratch.
defaults:
  - scannet_sonata
  - override /model: utonia

weights: utonia
data:
  batch_size: 64
task:
  optimizer: {lr: 1e-3, weight_decay: 0.01}
