_target_: pointlight.models.OACNNs
_partial_: true
base_channels: 64
enc_depths: [3, 3, 9, 8]
enc_channels: [64, 64, 128, 256]
cell_sizes: [[8, 12, 16, 16], [6, 9, 12, 12], [4, 6, 8, 8], [3, 4, 6, 6]]
dec_channels: [256, 256, 256, 256]
bn_momentum: 0.01
replay: true # on a GPU, run as a CUDA graph where that gives the same result
