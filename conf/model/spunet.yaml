_target_: pointlight.models.SpUNet
_partial_: true
base_channels: 32
enc_depths: [2, 3, 4, 6]
enc_channels: [32, 64, 128, 256]
dec_depths: [2, 2, 2, 2]
dec_channels: [96, 96, 128, 256]
bn_momentum: 0.01
replay: true # on a GPU, run as a CUDA graph where that gives the same result
