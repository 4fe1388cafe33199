defaults:
  - base/indoor
  - _self_

_target_: pointlight.data.S3DISDataModule
root: null # the raw download, or prepared scenes
cache_dir: null
test_area: 5
augment:
  elastic: null
after_grid:
  crop: {max_points: 204800, ratio: 0.6}
