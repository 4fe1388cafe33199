defaults:
  - base/lidar
  - _self_

_target_: pointlight.data.SemanticKITTIDataModule
bounds: [[-35.2, -35.2, -4], [35.2, 35.2, 2]]
