# @package _global_
# The least time to the standard recipe's quality: experiment=splat_fast data.root=DIR
defaults:
  - splat
  - override /strategy: budgeted_growth

trainer:
  max_steps: 6000

task:
  rates:
    means: [3e-4, 1.2e-5]
    log_scales: 0.025
    quats: 2e-3
    opacity_logits: 0.05
    sh_dc: 5e-3
    sh_rest: 2.5e-3
  cooldown_steps: 0.25
  sh_every: 0.08
  betas: [0.9, 0.99]
  sparse_adam: true
  ssim_weight: 0.35
  triangulated_points_per_pixel: 0.19

callbacks:
  snapshots:
    test_at: []
    preview_every: 0
