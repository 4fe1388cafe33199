# @package _global_
# The linear probe: trains one linear layer on the frozen encoder's features of all stages.
defaults:
  - s3dis_sonata

model:
  dec_depths: []
task:
  freeze: [backbone]
  lr_scales: {block: null}
