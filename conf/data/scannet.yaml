defaults:
  - base/indoor
  - _self_

_target_: pointlight.data.ScanNetDataModule
root: null # the raw download, or prepared scenes
cache_dir: null
num_classes: 20
train_split: train
val_split: val
test_split: val # the labels of `test` are not public; select it to write a submission
