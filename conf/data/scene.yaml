# Posed images: COLMAP, Blender, nerfstudio, instant-ngp or LLFF. See docs/scenes.md.
_target_: pointlight.data.PosedImageDataModule
root: null # the scene's directory
images: null # the images' directory, if they are not in the scene's
downscale: 1 # divides the image size; uses a directory such as images_4 if it exists
max_width: 1600 # wider images are downscaled; null for no limit
masks: true
mask_mode: ignore # background trains the masked pixels to be transparent
extra_maps: [] # per-pixel maps to load, such as [depth, normal, label]
depth_unit: null # the length of one unit of a depth map; null is 0.001 for integers, and otherwise 1
sparse_points: true # false starts as a scene without them does
test_every: 8 # 0 trains on every image
use_listed_test_images: null # false applies test_every even if the scene's files list test images
val_every: 0
views_per_batch: 25 # optimizer steps per Lightning step
device_memory: 0.3 # the fraction of GPU memory that images may occupy; the rest are streamed
host_memory: 0.5 # the fraction of free host memory for streamed images; the rest are decoded on demand
num_workers: null # decoding threads; null is one per core, up to 16
seed: ${seed}
