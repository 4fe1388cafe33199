_target_: pointlight.data.ModelNet40Pairs
root: null # resampled text, HDF5 or OFF meshes; null downloads the text to data/
cache_dir: null
num_points: 1024
factor: 4 # each angle is uniform in [0, pi / factor]
unseen: false # train on classes 0-19, test on 20-39
gaussian_noise: false # the same noise on both clouds
independent_noise: false # separate noise for each cloud
independent_points: false # disjoint points in the two clouds; requires shapes of 2 * num_points
batch_size: 32
eval_batch_size: null
val_fraction: 0.0
repeats: 1
num_workers: 0
seed: ${seed}
