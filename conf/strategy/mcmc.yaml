_target_: pointlight.models.splatting.MCMC
# Steps, or as a float of at most 1, that fraction of trainer.max_steps:
start: 0.016667 # 500 of 30,000
stop: 0.833333 # 25,000
every: 0.003333 # 100

cap: 1000000
growth: 0.05
dead_opacity: 0.005
noise: 5e5
opacity_penalty: 0.01
scale_penalty: 0.01
