# @package _global_
# The decoder probe: trains a decoder on the frozen encoder.
defaults:
  - s3dis_sonata

task:
  freeze: [backbone.encoder]
