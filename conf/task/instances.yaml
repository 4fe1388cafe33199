defaults:
  - segmentation
  - _self_

_target_: pointlight.tasks.InstanceSegmentation
head:
  _target_: pointlight.models.PointGroup
  bn_momentum: 0.01
losses:
  lovasz: {weight: 0.0}
shift_weight: 1.0
stuff: [] # the classes that have no instances
radius: 1.5 # in voxels
min_voxels: 101
precise: false
