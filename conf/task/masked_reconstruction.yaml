defaults:
  - _self_
  - schedule: one_cycle

_target_: pointlight.tasks.MaskedReconstruction
seed: ${seed}
backbone: ${model}
mask_fraction: 0.5
mask_voxels: 8 # the edge length of a masked cube
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 6e-3
  weight_decay: 0.05
  fused: true
lr_scales:
  block: 0.1
freeze: []
ema_decay: null
bn_warmup: true
schedule_interval: step # or epoch
schedule_monitor: null # the metric for ReduceLROnPlateau
max_voxels: 1000000 # outside training, a larger scene is processed in tiles
