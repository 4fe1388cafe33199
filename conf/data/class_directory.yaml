_target_: pointlight.data.ClassDirectoryDataModule
root: null # clouds or meshes in <split>/<class>/, <class>/<split>/ or <class>/
up: z
grid_size: 0.02
num_points: 2048
features: [coord, local_shape]
batch_size: 32
eval_batch_size: null
val_fraction: 0.0
repeats: 1
num_workers: 2
seed: ${seed}
augment:
  scale: {_target_: pointlight.data.transforms.Scale, low: 0.8, high: 1.25, per_axis: true}
  shift: {_target_: pointlight.data.transforms.Shift, limit: 0.1}
