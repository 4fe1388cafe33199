_target_: pointlight.models.PointNet2
_partial_: true
centers: [512, 128]
radii: [0.2, 0.4]
neighbors: [32, 64]
widths: [[64, 64, 128], [128, 128, 256]]
global_widths: [256, 512, 1024]
