_target_: pointlight.tasks.Splatting
seed: ${seed}
model: ${model}
rates: # learning rates; [initial, final] decays log-linearly over decay_steps
  means: [1.6e-4, 1.6e-6] # in extents of the scene
  log_scales: 5e-3
  quats: 1e-3
  opacity_logits: 0.025
  sh_dc: 2.5e-3
  sh_rest: 1.25e-4
  exposures: [1e-2, 1e-3] # divided by the square root of the number of training views
  poses: [1e-4, 1e-6]
# Steps, or as a float of at most 1, that fraction of trainer.max_steps:
decay_steps: 1.0
cooldown_steps: 0
sh_every: 0.033333 # 1,000 of 30,000
betas: [0.9, 0.999]
sparse_adam: false # true updates only what has a gradient in a step's view
ssim_weight: 0.2
background: auto # black, white or random; auto is random for images with alpha, and otherwise black
depth_weight: 0.0 # needs data.extra_maps=[depth]
depth_mode: metric # relative or relative_inverse for monocular depth, known up to a scale and a shift
normal_weight: 0.0 # needs data.extra_maps=[normal]
normal_consistency_weight: 0.0 # between the rendered normals and those of the rendered depth
random_points: 100000 # the initial count of a scene without sparse points
triangulated_points_per_pixel: null # adds points from stereo; null does so only without sparse points, 0 never
exposure: false
appearance: false # exposure and vignetting; also scores held-out views with a predicted correction
refine_poses: false
fuse_backward: true # false always writes .grad; gradient hooks and clipping do so automatically
lpips: null # {_target_: pointlight.models.LPIPS} adds test/lpips
