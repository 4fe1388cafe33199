_target_: pointlight.models.OneCycleLR
_partial_: true
warmup: 0.05
start_divisor: 10
final_divisor: 1000
