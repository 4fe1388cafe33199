# @package _global_
# Masked reconstruction on your own scans, which need no labels: experiment=folder_pretrain data.root=DIR
defaults:
  - scannet_ptv3
  - override /data: folder
  - override /task: masked_reconstruction

data:
  labeled: false
callbacks:
  checkpoints: {monitor: val/masked_mse, mode: min}
