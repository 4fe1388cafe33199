_target_: pointlight.models.PointTransformerV2
_partial_: true
enc_depths: [1, 2, 2, 6, 2]
enc_channels: [48, 96, 192, 384, 512]
enc_neighbors: [8, 16, 16, 16, 16]
grid_sizes: [0.06, 0.15, 0.375, 0.9375]
dec_depths: [1, 1, 1, 1] # [] omits the decoder
dec_channels: [48, 96, 192, 384]
dec_neighbors: [16, 16, 16, 16]
group_channels: 8
drop_path: 0.3
interpolate: false
replay: true # on a GPU, run as a CUDA graph where that gives the same result
