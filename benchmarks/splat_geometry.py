"""Measures the mesh of a splatting run, and on the built-in scene also its lifted labels.

    python benchmarks/splat_geometry.py RUN [--image OUT.png]

For any scene, it prints the time of `extract_mesh`, and compares the mesh with the held-out views: the pixels
whose rendered depth lies on the mesh, and the PSNR of the mesh's colors there. A run of
`experiment=demo_splat` is also compared with the exact surface and labels. `--image` shows three held-out
photographs above the mesh's colors and normals.
"""

import argparse
import time
from pathlib import Path

import torch
from scipy.spatial import KDTree
from torch import Tensor

from pointlight import Camera, Gaussians, PointCloud
from pointlight.data import DemoSceneDataModule
from pointlight.data.datasets.demo_scene import compute_object_distances, trace_true_surface
from pointlight.geometry.depth_fusion import DepthImage
from pointlight.geometry.surface import compute_vertex_normals
from pointlight.inference import extract_mesh, lift_labels, render_labels
from pointlight.io.image import to_pixels, write_image
from pointlight.models.splatting import render
from pointlight.runs.splat_geometry import StageTimer
from pointlight.runs.splats import load_scene, load_splat_model
from pointlight.structures import View

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THRESHOLD = 0.02  # in the built-in scene's units; its table has a radius of 1.2


def measure_vertex_distances(mesh: PointCloud, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the distance from each of `points` to the nearest vertex, and that vertex's index."""
    distances, indices = KDTree(mesh.coord.numpy()).query(points.numpy(), workers=-1)
    return torch.from_numpy(distances), torch.from_numpy(indices)


def compare_with_views(mesh: PointCloud, gaussians: Gaussians, views: list[View], near: float) -> None:
    points = []
    depths = []
    colors = []
    for view in views:
        rendering = render(gaussians, view.camera, near=near, depth="median")
        image = DepthImage(view.camera, rendering.depth.cpu(), view.image[:3] / 255)
        rays, depth = image.unproject_pixels(torch.inf)
        points.append((view.camera.position + rays * depth[:, None])[::23])
        depths.append(depth[::23])
        colors.append(image.color[:, image.depth > 0].T[::23])
    depth = torch.cat(depths)
    is_in_range = depth <= 2 * depth.median()
    distances, indices = measure_vertex_distances(mesh, torch.cat(points)[is_in_range])
    is_on_mesh = distances < 0.01 * depth.median()
    error = (mesh.color[indices] - torch.cat(colors)[is_in_range])[is_on_mesh].square().mean()
    print(
        f"held-out pixels within twice the median depth: {is_on_mesh.float().mean():.1%} lie within 1% of "
        f"that depth of the mesh, whose colors there have {-10 * error.log10():.2f} dB"
    )


def compare_with_true_surface(mesh: PointCloud, cameras: list[Camera]) -> None:
    true_points = torch.cat([points[labels >= 0] for points, labels in map(trace_true_surface, cameras)])
    accuracy = compute_object_distances(mesh.coord).amin(1)
    completeness, _ = measure_vertex_distances(mesh, true_points)
    for name, distances in (("mesh to surface", accuracy), ("surface to mesh", completeness)):
        fraction = (distances < THRESHOLD).float().mean()
        print(f"{name}: mean {distances.mean():.4f}, {fraction:.1%} within {THRESHOLD}")


def measure_lifted_labels(gaussians: Gaussians, data: DemoSceneDataModule, near: float) -> None:
    label_maps = [(camera, trace_true_surface(camera)[1]) for camera in data.train_cameras]
    start = time.process_time()
    gaussians = lift_labels(gaussians, label_maps)
    seconds = time.process_time() - start
    cameras = [frame.camera for frame in data.splits["test"]]
    expected = torch.stack([trace_true_surface(camera)[1] for camera in cameras])
    actual = torch.stack([render_labels(gaussians, camera, near=near).cpu() for camera in cameras])
    ious = [
        100
        * ((actual == label) & (expected == label)).sum()
        / ((actual == label) | (expected == label)).sum()
        for label in range(7)
    ]
    print(f"lift: {seconds:.1f} s of CPU time; held-out mIoU {sum(ious) / 7:.1f}, lowest IoU {min(ious):.1f}")


def write_preview(mesh: PointCloud, views: list[View], path: Path) -> None:
    """Draws each vertex as an opaque Gaussian of about half an edge's length."""
    edge_length = (mesh.coord[mesh.faces[:, 0]] - mesh.coord[mesh.faces[:, 1]]).norm(dim=1).median()
    normals = compute_vertex_normals(mesh.coord, mesh.faces).to(DEVICE)
    vertices = Gaussians.from_colors(
        means=mesh.coord,
        scales=(0.45 * edge_length).expand(len(mesh), 3),
        colors=mesh.color,
        opacities=torch.ones(len(mesh)),
    ).to(DEVICE)
    columns = []
    for view in views[:: max(1, len(views) // 3)][:3]:
        normal_colors = 0.5 - 0.5 * normals @ view.camera.rotation.T.to(DEVICE)
        renders = [
            render(vertices, view.camera, colors=colors).color.cpu() for colors in (None, normal_colors)
        ]
        columns.append(torch.cat([view.composite_over(torch.zeros(3)), *renders], 1))
    write_image(to_pixels(torch.cat(columns, 2)), path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--image", type=Path)
    args = parser.parse_args()
    model = load_splat_model(args.run)
    data = load_scene(model)
    gaussians = model.gaussians.to(DEVICE)
    start = time.perf_counter()
    cpu_start = time.process_time()
    mesh = extract_mesh(model.task.to(DEVICE), data.train_cameras, on_stage_end=StageTimer().end_stage)
    print(
        f"mesh: {len(gaussians):,} Gaussians and {len(data.train_cameras)} views to "
        f"{len(mesh.faces):,} faces in {time.perf_counter() - start:.1f} s on {DEVICE} "
        f"({time.process_time() - cpu_start:.1f} s of CPU time)"
    )
    if DEVICE == "cuda":
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    test_frames = data.splits["test"]
    views = [frame.view() for frame in test_frames[:: 1 + len(test_frames) // 16]]
    compare_with_views(mesh, gaussians, views, model.near)
    if args.image:
        write_preview(mesh, views, args.image)
    if isinstance(data, DemoSceneDataModule):
        compare_with_true_surface(mesh, [frame.camera for frame in test_frames])
        measure_lifted_labels(gaussians, data, model.near)


if __name__ == "__main__":
    main()
