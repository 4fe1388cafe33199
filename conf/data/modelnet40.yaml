_target_: pointlight.data.ModelNet40DataModule
root: null # resampled text, HDF5 or OFF meshes; null downloads the text to data/
cache_dir: null
# auto: 0.01, 8,192 and [coord, normal] for text and meshes; 0.04, all points and [coord] for HDF5
grid_size: auto
num_points: auto
features: auto
hdf5: null # the values of auto for the HDF5 format; unused by the other formats
batch_size: 32
eval_batch_size: null
val_fraction: 0.0
repeats: 1
num_workers: 1
seed: ${seed}
augment:
  scale: {_target_: pointlight.data.transforms.Scale, low: 0.7, high: 1.5, per_axis: true}
  shift: {_target_: pointlight.data.transforms.Shift, limit: 0.2}
