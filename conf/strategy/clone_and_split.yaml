_target_: pointlight.models.splatting.CloneAndSplit
# Steps, or as a float of at most 1, that fraction of trainer.max_steps:
start: 0.016667 # 500 of 30,000
stop: 0.5
reset_every: 0.1

every: 100 # the views that a gradient is averaged over; with fewer, noise exceeds the threshold
gradient_threshold: 2e-4
split_scale: 0.01 # relative to the scene extent
prune_opacity: 0.005
prune_scale: 0.1
reset_opacity: 0.01
