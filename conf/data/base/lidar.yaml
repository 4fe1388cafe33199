# @package data
defaults:
  - scans
  - _self_

root: null
train_split: train
val_split: val
test_split: val # the labels of `test` are not public; select it to write a submission
grid_size: 0.05
features: [coord, intensity]
origin: sensor
