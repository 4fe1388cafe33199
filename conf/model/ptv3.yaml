_target_: pointlight.models.PointTransformerV3
_partial_: true
enc_depths: [2, 2, 2, 6, 2]
enc_channels: [32, 64, 128, 256, 512]
dec_depths: [2, 2, 2, 2] # [] omits the decoder
dec_channels: [64, 64, 128, 256]
head_channels: 16
patch_size: 1024
mlp_ratio: 4
drop_path: 0.3
orders: [z, z-trans, hilbert, hilbert-trans]
shuffle_orders: true
position_bias: false
bn_momentum: 0.01
replay: true # on a GPU, run as a CUDA graph where that gives the same result
gradient_checkpointing: false # true recomputes each block in the backward pass, which saves memory
block: {_target_: pointlight.models.ptv3.Block, _partial_: true}
attention: {_target_: pointlight.models.ptv3.Attention, _partial_: true}
