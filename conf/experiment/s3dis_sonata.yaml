# @package _global_
# Fine-tunes the released encoder with a new decoder.
defaults:
  - scannet_sonata
  - override /data: s3dis

data:
  repeats: 30
  augment:
    elastic: {_target_: pointlight.data.transforms.ElasticDistortion, levels: [[0.2, 0.4], [0.8, 1.6]], p: 0.95}
task:
  voting: {thin: 0.01}
