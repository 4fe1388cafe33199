_target_: pointlight.models.LitePT
_partial_: true
enc_depths: [2, 2, 2, 6, 2]
enc_channels: [36, 72, 144, 252, 504]
dec_depths: [0, 0, 0, 0] # the decoder only unpools; [] omits it
dec_channels: [72, 72, 144, 252]
conv_stages: 3 # the finest stages have convolutions, and the others attention
head_channels: 18
bn_momentum: 0.01
patch_size: 1024
mlp_ratio: 4
drop_path: 0.3
orders: [z, z-trans, hilbert, hilbert-trans]
shuffle_orders: true
replay: true # on a GPU, run as a CUDA graph where that gives the same result
gradient_checkpointing: false # true recomputes each block in the backward pass, which saves memory
attention: {_target_: pointlight.models.RotaryAttention, _partial_: true, base: 100, positions: grid}
