_target_: pointlight.models.splatting.GaussianModel
_partial_: true
sh_degree: 3
antialiased: false
initial_opacity: 0.1
initial_scale: 1.0 # relative to the RMS distance to the three nearest points
near_plane: null # in scene units; null is the paper's 0.2, or less in a scene too small for that
