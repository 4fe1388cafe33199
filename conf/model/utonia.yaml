defaults:
  - sonata
  - _self_

_target_: pointlight.models.Utonia
enc_channels: [54, 108, 216, 432, 576]
dec_channels: [54, 108, 216, 432]
head_channels: 18
coord_scale: 0.5 # the released weights expect coord_scale * data.grid_size = 0.01
attention: {_target_: pointlight.models.RotaryAttention, base: 10, axis_jitter: 1.1, scale_jitter: 1.2}
