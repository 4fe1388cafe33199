# @package task
schedule:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  mode: ${callbacks.checkpoints.mode}
  factor: 0.1
  patience: 10
schedule_interval: epoch
schedule_monitor: ${callbacks.checkpoints.monitor}
