_target_: torch.optim.lr_scheduler.CosineAnnealingLR
_partial_: true
T_max: null # null is the length of the run
eta_min: 0.0
