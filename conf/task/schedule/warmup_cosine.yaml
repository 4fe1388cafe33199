_target_: torch.optim.lr_scheduler.SequentialLR
_partial_: true
milestones: [100] # the length of the warm-up
schedulers:
  - _target_: torch.optim.lr_scheduler.LinearLR
    _partial_: true
    start_factor: 0.01
    total_iters: ${task.schedule.milestones[0]}
  - _target_: torch.optim.lr_scheduler.CosineAnnealingLR
    _partial_: true
