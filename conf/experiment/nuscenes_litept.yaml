# @package _global_
# LitePT-S from scratch.
defaults:
  - nuscenes_ptv3
  - override /model: litept
