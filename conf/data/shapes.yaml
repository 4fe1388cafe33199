# Procedural solids, for the demo and for tests.
_target_: pointlight.data.SyntheticShapesDataModule
train_size: 512
test_size: 128
num_points: 256
grid_size: 0.1
features: [coord, normal]
batch_size: 16
eval_batch_size: null
val_fraction: 0.0
repeats: 1
num_workers: 0
seed: ${seed}
augment:
  scale: {_target_: pointlight.data.transforms.Scale, low: 0.9, high: 1.1}
