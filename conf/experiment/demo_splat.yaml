# @package _global_
# The demo: the standard recipe, shortened, on a procedural scene.
defaults:
  - splat
  - override /data: demo_scene

data:
  width: 320
task:
  sh_every: 0.214 # 150 of 700
strategy:
  start: 0.143 # 100
  stop: 0.714 # 500
  gradient_threshold: 4e-4
  reset_every: 0
trainer:
  max_steps: 700
