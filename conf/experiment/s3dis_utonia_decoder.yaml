# @package _global_
# The decoder probe: trains a decoder on the frozen encoder.
defaults:
  - s3dis_utonia

task:
  freeze: [backbone.encoder]
  optimizer: {lr: 2e-3, weight_decay: 0.02}
