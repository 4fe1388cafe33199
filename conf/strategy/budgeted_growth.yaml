_target_: pointlight.models.splatting.BudgetedGrowth
# Steps, or as a float of at most 1, that fraction of trainer.max_steps:
start: 0.03
stop: 0.5
every: 0.015
reset_at: 0.2

cap: null # the largest final count; null is gaussians_per_pixel times the pixels of one training image
gaussians_per_pixel: 1.0
overshoot: 1.0 # early on, the count may exceed the budget by this fraction of it
gradient_threshold: 1e-3
min_count: 150000 # growth up to this count ignores gradient_threshold
min_count_overshoot: ${.overshoot} # early on, min_count is higher by this fraction of it
prune_opacity: 0.005
prune_fraction: 0.01
opacity_decay: 0.05
reset_opacity: 0.05
