"""Rigid registration of two clouds or meshes of any size, position and units."""

from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor

from cuda_ops import dense, nearest_rotation
from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import resample_cloud, resolve_units, swap_up_axis
from pointlight.inference.assumptions import resolve_assumptions
from pointlight.models.alignment import find_nearest_neighbors, icp
from pointlight.seeding import seeded_generator
from pointlight.structures import PointCloud, Rigid
from pointlight.tasks.registration import Registration

# The most points that ICP uses while it compares initializations, and in its final run.
SEARCH_SOURCE_POINTS = 512
SEARCH_TARGET_POINTS = 20_000
FINAL_SOURCE_POINTS = 10_000
FINAL_TARGET_POINTS = 100_000
MAX_SIZE_RATIO = 2.0
_INITIALIZATIONS = ("the network", "the network, from target to source", "the files' own orientation")


class Alignment(NamedTuple):
    """The result of registering a source to a target.

    Attributes:
        motion: float64, in the files' axes and units.
        distance: the RMS distance from the transformed source's points to their nearest target points.
        spacing: the RMS distance between nearest neighbors of the target. A good fit's `distance` is near
            or below it.
        start: describes the initialization that `motion` came from.
    """

    motion: Rigid
    distance: float
    spacing: float
    start: str


def _subsample_points(points: Tensor, max_count: int) -> Tensor:
    """Returns a seeded random subset of (N, 3) `points`, with shape (1, min(N, max_count), 3)."""
    return points[torch.randperm(len(points), generator=seeded_generator("pair"))[:max_count]][None]


def _concatenate_motions(first: Rigid, second: Rigid) -> Rigid:
    return Rigid(*map(torch.cat, zip(first, second, strict=True)))


def _compute_principal_axes(centered: Tensor) -> Tensor:
    return torch.linalg.eigh((centered.T @ centered).cpu()).eigenvectors


def _compute_principal_rotations(source: Tensor, target: Tensor) -> Tensor:
    """Returns the (24, 3, 3) rotations that map the principal axes of one centered cloud to the other's."""
    source_axes = _compute_principal_axes(source)
    target_axes = _compute_principal_axes(target)
    signed_orders = product(permutations(range(3)), product((1, -1), repeat=3))
    matrices = torch.stack(
        [target_axes[:, order] * torch.tensor(signs) @ source_axes.T for order, signs in signed_orders]
    )
    return matrices[matrices.det() > 0].to(source.device)


def _compute_rms_distance(motion: Rigid, source: Tensor, target: Tensor) -> Tensor:
    return find_nearest_neighbors(motion.apply(source), target)[1].square().mean(1).sqrt()


def _compute_point_spacing(points: Tensor) -> Tensor:
    """Returns the RMS distance from (N, 3) `points` to their nearest neighbors."""
    queries = _subsample_points(points, FINAL_SOURCE_POINTS)
    return dense.knn(points[None], 2, queries)[1][..., 1].square().mean().sqrt()


def _search_initializations(
    task: Registration, source: Tensor, target: Tensor, network_estimates: Rigid
) -> tuple[Rigid, str]:
    """Runs ICP from several initializations, and returns the best motion and its initialization's name.

    The network alone is not enough, since it covers only the angles that it was trained on.
    """
    identity = torch.eye(3, device=source.device)[None]
    rotations = torch.cat([identity, _compute_principal_rotations(source, target)])
    rotation_motions = Rigid(rotations, rotations.new_zeros(len(rotations), 3))
    initial_motions = _concatenate_motions(network_estimates, rotation_motions)
    source_sample = _subsample_points(source, SEARCH_SOURCE_POINTS)
    target_sample = _subsample_points(target, SEARCH_TARGET_POINTS)
    motions = icp(source_sample, target_sample, initial_motions, task.icp_iterations)
    distances = _compute_rms_distance(motions, source_sample, target_sample)
    # A symmetric shape has several equally good fits, so take the first within 5% of the minimum.
    index = int((distances <= 1.05 * distances.min() + 1e-5).nonzero()[0])
    name = _INITIALIZATIONS[index] if index < len(_INITIALIZATIONS) else "the principal axes"
    return Rigid(motions.rotation[index, None], motions.translation[index, None]), name


def _normalize_clouds(clouds: list[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Centers the source and the target, and divides both by the source's radius.

    Returns:
        The float32 clouds, their means and the radius.
    """
    means = [cloud.mean(0) for cloud in clouds]
    centered = [cloud - mean for cloud, mean in zip(clouds, means, strict=True)]
    sizes = [float(cloud.square().sum(1).mean().sqrt()) for cloud in centered]
    for name, cloud in zip(("source", "target"), centered, strict=True):
        eigenvalues = torch.linalg.eigvalsh(cloud.T @ cloud)
        if not eigenvalues[1] > 1e-12 * eigenvalues[2]:
            raise InputError(f"the {name}'s points lie on one line, so the rotation is undetermined")
    if max(sizes) > MAX_SIZE_RATIO * min(sizes):
        raise InputError(
            f"the target is {sizes[1] / sizes[0]:.3g} times the size of the source, so no rigid motion "
            "aligns them: both must contain the whole object, in the same units"
        )
    radius = centered[0].norm(dim=1).max()
    return [(cloud / radius).float() for cloud in centered], means, radius


@torch.no_grad()
def align_clouds(
    task: Registration, source: PointCloud, target: PointCloud, *, up: str | None = None, refine: bool = True
) -> Alignment:
    """Returns the rigid motion from `source` to `target`. Both contain one whole object, in the same units.

    Args:
        up: the source's up axis. Defaults to its file format's, and then to the model's.
        refine: False returns the network's estimate, without ICP.
    """
    up = resolve_assumptions(task, source, up=up).up
    unit_sizes = [
        size for cloud in (source, target) if cloud.meters_per_unit for size in resolve_units(cloud)
    ]
    if unit_sizes and max(unit_sizes) > 1.0001 * min(unit_sizes):
        raise InputError(
            f"their axes have units of {min(unit_sizes):g} and {max(unit_sizes):g} m, so no rigid motion "
            "aligns their coordinates: convert both to one unit"
        )
    samples = [resample_cloud(cloud, FINAL_TARGET_POINTS).coord.double() for cloud in (source, target)]
    clouds, (source_mean, target_mean), radius = _normalize_clouds(samples)
    moving, fixed = (swap_up_axis(cloud, up, task.spec.up).to(task.device) for cloud in clouds)

    point_count = min(task.spec.num_points or len(moving), len(moving), len(fixed))
    network_input = torch.cat([_subsample_points(moving, point_count), _subsample_points(fixed, point_count)])
    motion = task(network_input[:1], network_input[1:])
    initialization = _INITIALIZATIONS[0]
    moving_sample = _subsample_points(moving, FINAL_SOURCE_POINTS)
    if refine and task.icp_iterations:
        reverse_estimate = task(network_input[1:], network_input[:1]).inverse()
        estimates = _concatenate_motions(motion, reverse_estimate)
        motion, initialization = _search_initializations(task, moving, fixed, estimates)
        motion = icp(moving_sample, fixed[None], motion, task.icp_iterations)

    distance = float(_compute_rms_distance(motion, moving_sample, fixed[None])) * float(radius)
    spacing = float(_compute_point_spacing(fixed)) * float(radius)
    axis_swap = swap_up_axis(torch.eye(3, dtype=torch.float64), up, task.spec.up)
    rotation = axis_swap @ nearest_rotation(motion.rotation[0].cpu().double()) @ axis_swap
    translation = (
        target_mean + radius * (axis_swap @ motion.translation[0].cpu().double()) - rotation @ source_mean
    )
    return Alignment(Rigid(rotation, translation), distance, spacing, initialization)
