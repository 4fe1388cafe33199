defaults:
  - base/lidar
  - _self_

_target_: pointlight.data.NuScenesDataModule
