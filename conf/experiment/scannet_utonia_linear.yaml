# @package _global_
# The linear probe: trains one linear layer on the frozen encoder's features of all stages.
defaults:
  - scannet_utonia

data:
  batch_size: 24
model:
  dec_depths: []
task:
  freeze: [backbone]
  lr_scales: {block: null}
  optimizer: {lr: 2e-3, weight_decay: 0.02}
