defaults:
  - default

wandb:
  _target_: pointlight.runs.ResumableWandbLogger
  project: pointlight
  group: ${name}
  offline: false
