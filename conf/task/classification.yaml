defaults:
  - _self_
  - schedule: one_cycle

_target_: pointlight.tasks.Classification
seed: ${seed}
backbone: ${model}
head:
  _target_: pointlight.models.Classifier
  _partial_: true
  dropout: 0.5
losses:
  cross_entropy:
    _target_: pointlight.models.CrossEntropy
    weight: 1.0
    class_weights: null
    label_smoothing: 0.0
    ignore_index: -1
  lovasz:
    _target_: pointlight.models.Lovasz
    weight: 1.0
    ignore_index: -1
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 1e-3
  weight_decay: 0.01
  fused: true
lr_scales:
  block: 0.1
freeze: [] # submodules of the model that do not change, such as [backbone]
ema_decay: null # such as 0.999, to validate, test and save a moving average of the weights
bn_warmup: true # keeps BatchNorm's running statistics current early in a run
schedule_interval: step # or epoch
schedule_monitor: null # the metric for ReduceLROnPlateau
votes: 1
