_target_: pointlight.models.DCP
neighbors: 20
widths: [64, 64, 128, 256]
channels: 512
transformer: true # false is DCP-v1
heads: 4
hidden: 1024
centre: false
