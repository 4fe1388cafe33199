# @package _global_
# ${if_hdf5:A,B} is the tuned A on the HDF5 format, and the published B on the others; see docs/ptv3.md.
defaults:
  - modelnet_ptv3_published
  - override /model: ptv3_modelnet

data:
  hdf5:
    grid_size: 0.04
    features: ${if_hdf5:[coord,local_shape],[coord]}
  batch_size: ${if_hdf5:128,32}
  augment:
    scale:
      low: ${if_hdf5:0.8,0.7}
      high: ${if_hdf5:1.25,1.5}
    shift:
      limit: ${if_hdf5:0.1,0.2}
    mix: {_target_: pointlight.data.transforms.CutMix, p: 0.0}
task:
  head:
    _target_: ${if_hdf5:pointlight.models.MaxPoolClassifier,pointlight.models.Classifier}
  losses:
    cross_entropy:
      label_smoothing: ${if_hdf5:0.2,0.0}
    lovasz:
      weight: ${if_hdf5:0.0,1.0}
  optimizer:
    _target_: ${if_hdf5:pointlight.models.RMSMatchedMuon,torch.optim.AdamW}
    lr: ${if_hdf5:1.2e-3,1e-3}
    weight_decay: ${if_hdf5:0.6,0.01}
  lr_scales:
    block: ${if_hdf5:null,0.1}
trainer:
  max_epochs: ${if_hdf5:30,300}
