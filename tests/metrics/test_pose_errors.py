import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from pointlight.metrics.pose_errors import PoseErrors, compute_euler_degrees, compute_geodesic_degrees
from pointlight.structures import Rigid


def make_rotation_matrices(angles):
    return torch.tensor(Rotation.from_euler("zyx", angles, degrees=True).as_matrix())


def test_angles_match_scipy():
    first = Rotation.random(200, 0)
    second = Rotation.random(200, 1)
    first_matrices = torch.tensor(first.as_matrix())
    second_matrices = torch.tensor(second.as_matrix())
    np.testing.assert_allclose(
        compute_euler_degrees(first_matrices), first.as_euler("zyx", degrees=True), atol=1e-9
    )
    np.testing.assert_allclose(
        compute_geodesic_degrees(first_matrices, second_matrices),
        np.degrees((first.inv() * second).magnitude()),
    )


def test_small_geodesic_angle_is_accurate_in_float32():
    first = make_rotation_matrices([[10, 20, 30]]).float()
    second = make_rotation_matrices([[10.001, 20, 30]]).float()
    assert compute_geodesic_degrees(first, second).item() == pytest.approx(0.001, rel=0.01)


def test_errors_are_means_over_pairs_and_components():
    errors = PoseErrors()
    for estimates, truths, shift in (
        ([[13, 20, 30]] * 2, [[10, 20, 30]] * 2, 0.3),
        ([[177, 0, 0]], [[-177, 0, 0]], 0),
    ):
        zeros = torch.zeros(len(truths), 3)
        errors.update(
            Rigid(make_rotation_matrices(estimates), zeros - shift),
            Rigid(make_rotation_matrices(truths), zeros),
        )
    assert {name: value.item() for name, value in errors.compute().items()} == pytest.approx(
        {
            "rotation_mse": 6,
            "rotation_rmse": 6**0.5,
            "rotation_mae": 12 / 9,
            "translation_mse": 0.06,
            "translation_rmse": 0.06**0.5,
            "translation_mae": 0.2,
            "geodesic": 4,
        }
    )
