# @package _global_
# The best quality within the standard recipe's time: experiment=splat_best data.root=DIR
defaults:
  - splat_fast

trainer:
  max_steps: 10000

strategy:
  stop: 0.6
  gaussians_per_pixel: 1.5
  overshoot: 2.5
  gradient_threshold: 5.5e-4
  min_count: 200000
  min_count_overshoot: 0.0
  prune_fraction: 0.0
  opacity_decay: 0.12
