from dataclasses import replace

import pytest
import torch

from pointlight.data.datasets.synthetic_rooms import generate_room
from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.structures import InputSpec

INDOOR_SPEC = InputSpec(grid_size=0.02, features=("color", "normal"), origin="floor")


def test_batch_is_invariant_to_the_axes_units_and_origin_of_the_file():
    cloud = generate_room("frame", 2000)
    coord = (cloud.coord.double() * 1000 + torch.tensor([5e8, 4e9, 3e5]))[:, [0, 2, 1]]
    transformed_cloud = replace(cloud, coord=coord, normal=cloud.normal[:, [0, 2, 1]])
    expected = to_batch(cloud, INDOOR_SPEC)
    actual = to_batch(transformed_cloud, INDOOR_SPEC, up="y", scale=1e-3)
    torch.testing.assert_close(actual.coord, expected.coord)
    assert torch.equal(actual.normal, expected.normal)
    assert expected.coord[:, 2].min() == 0


def test_missing_field_raises_input_error():
    with pytest.raises(InputError, match="needs color"):
        to_batch(replace(generate_room("frame", 2000), color=None), INDOOR_SPEC)
