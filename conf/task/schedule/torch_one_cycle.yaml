_target_: torch.optim.lr_scheduler.OneCycleLR
_partial_: true
max_lr: ${task.optimizer.lr}
pct_start: 0.3
div_factor: 25.0
final_div_factor: 1e4
