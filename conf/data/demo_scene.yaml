# Procedural: striped spheres on a checkered table. For the demo and for tests.
_target_: pointlight.data.DemoSceneDataModule
images: 40
width: 192
test_every: 8
val_every: 0
views_per_batch: 10
seed: ${seed}
