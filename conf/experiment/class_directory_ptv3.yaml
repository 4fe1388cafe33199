# @package _global_
# Your own shapes, in a directory for each class: experiment=class_directory_ptv3 data.root=DIR
defaults:
  - modelnet_ptv3_published
  - override /data: class_directory
