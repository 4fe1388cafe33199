defaults:
  - one_cycle
  - _self_

warmup: 0.04
final_divisor: 100
