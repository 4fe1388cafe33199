# @package _global_
# The decoder probe: trains a decoder on the frozen encoder.
defaults:
  - scannet_sonata

task:
  freeze: [backbone.encoder]
