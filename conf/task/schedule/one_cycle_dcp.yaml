defaults:
  - one_cycle
  - _self_

warmup: 0.1
final_divisor: 10
