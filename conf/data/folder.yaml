defaults:
  - base/indoor
  - _self_

_target_: pointlight.data.ScanDirectoryDataModule
root: null # labeled PLY, LAS, LAZ, NPZ, PCD or text files, z up; or a list of such directories
root_weights: null # for root=[A,B], their relative frequencies in training; by default their sizes
cache_dir: null
train_split: train
val_split: auto # val, unless that is missing or is part of the test split
test_split: auto # test, or val if only that exists
labeled: true # false needs no labels, for a self-supervised task
classes: null # names, or {label: name}; by default classes.txt, or the labels that occur
ignore: [-1] # and LAS class 0, unless classes names it
features: auto # normals, with color and intensity if the training scans have them
extra_fields: [] # other per-point fields that batches carry, for a transform or a loss
crop_size: null # meters; train on random squares of large scans, and read only their points
min_crops: 1 # per epoch; by default, the crops' area equals the scans'
columns: null # for tables without a header, such as [x, y, z, label, intensity]
label_field: null # the property, column or LAS dimension of the labels; by default found by its name
scale: null # meters per unit; by default what a LAS file declares, or 1
raw_color_range: auto # [low, high]: the files' values that map to 0 and 1; auto fits the training scans
raw_intensity_range: auto
