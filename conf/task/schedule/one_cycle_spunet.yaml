defaults:
  - one_cycle
  - _self_

final_divisor: 10000
