defaults:
  - base/indoor
  - _self_

# Procedural rooms, for tests.
_target_: pointlight.data.SyntheticRoomsDataModule
train_size: 16
val_size: 4
test_size: 4
test_split: test
num_points: 2000
grid_size: 0.1
batch_size: 4
num_workers: 0
