defaults:
  - _self_
  - schedule: null

_target_: pointlight.tasks.Registration
seed: ${seed}
model: ${model}
match_weight: 0.0
icp_iterations: 50
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 1e-3
  weight_decay: 1e-4
  fused: true
freeze: [] # submodules of the model that do not change, such as [backbone]
ema_decay: null # such as 0.999, to validate, test and save a moving average of the weights
bn_warmup: true # keeps BatchNorm's running statistics current early in a run
schedule_interval: step # or epoch
schedule_monitor: null # the metric for ReduceLROnPlateau
