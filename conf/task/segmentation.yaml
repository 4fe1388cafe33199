defaults:
  - _self_
  - schedule: one_cycle

_target_: pointlight.tasks.Segmentation
seed: ${seed}
backbone: ${model}
head:
  _target_: pointlight.models.Segmenter
  _partial_: true
losses: # summed; one with a weight of 0 is not computed
  cross_entropy: {_target_: pointlight.models.CrossEntropy, weight: 1.0, class_weights: null, label_smoothing: 0.0}
  lovasz: {_target_: pointlight.models.Lovasz, weight: 1.0}
  dice: {_target_: pointlight.models.Dice, weight: 0.0, smooth: 1.0, exponent: 2.0}
  focal: {_target_: pointlight.models.Focal, weight: 0.0, gamma: 2.0, alpha: 0.5}
optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 6e-3
  weight_decay: 0.05
  fused: true
lr_scales:
  block: 0.1
freeze: [] # submodules of the model that do not change, such as [backbone]
ema_decay: null # such as 0.999, to validate, test and save a moving average of the weights
bn_warmup: true # keeps BatchNorm's running statistics current early in a run
schedule_interval: step # or epoch
schedule_monitor: null # the metric for ReduceLROnPlateau
max_voxels: 1000000 # outside training, a larger scene is labeled in tiles
precise: auto # the precise test: true, false, or auto to run it only on a GPU
voting:
  _target_: pointlight.data.Voting
  turns: [0, 90, 180, 270]
  scales: [1.0, 0.95, 1.05]
  flipped_scales: [1.0]
  thin: null
  batch_voxels: 500000
