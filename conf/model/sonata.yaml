# Also the network of Concerto.
_target_: pointlight.models.Sonata
_partial_: true
enc_depths: [3, 3, 3, 12, 3]
enc_channels: [48, 96, 192, 384, 512]
dec_depths: [2, 2, 2, 2] # [] omits the decoder
dec_channels: [64, 96, 192, 384]
head_channels: 16
patch_size: 1024
mlp_ratio: 4
drop_path: 0.3
orders: [z, z-trans, hilbert, hilbert-trans]
shuffle_orders: true
replay: true # on a GPU, run as a CUDA graph where that gives the same result
gradient_checkpointing: false # true recomputes each block in the backward pass, which saves memory
block: {_target_: pointlight.models.ptv3.Block, _partial_: true}
attention: {_target_: pointlight.models.ptv3.Attention, _partial_: true}
