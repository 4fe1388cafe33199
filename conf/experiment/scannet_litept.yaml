# @package _global_
# LitePT-S from scratch.
defaults:
  - scannet_ptv3
  - override /model: litept

data:
  repeats: 12 # 1,200 passes
trainer:
  gradient_clip_val: 1.0
