"""A tiny network of each architecture, with weights and inputs that are independent of torch's version."""

import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from pointlight.models.dcp import DCP
from pointlight.models.heads import Classifier, Segmenter
from pointlight.models.oacnns import OACNNs
from pointlight.models.pointgroup import PointGroup
from pointlight.models.pointnet2 import PointNet2
from pointlight.models.ptv2 import PointTransformerV2
from pointlight.models.ptv3 import PointTransformerV3
from pointlight.models.spunet import SpUNet
from pointlight.structures import PointBatch

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "fixtures/golden"
CLOUD_SIZES = (150, 40, 90, 70)
GRID_EDGE = 10
PTV3_SETTINGS = {"patch_size": 64, "drop_path": 0, "shuffle_orders": False, "bn_momentum": 0.1}
PTV2_SETTINGS = {"grid_sizes": [0.3], "dec_neighbors": [5], "group_channels": 4, "drop_path": 0}
HEAD_SETTINGS = {"hidden": [16], "dropout": 0}

MODEL_FACTORIES = {
    "ptv3_segmenter": lambda: Segmenter(
        PointTransformerV3(4, [2, 4], [16, 32], [2], [16], position_bias=True, **PTV3_SETTINGS), 5
    ),
    "ptv3_classifier": lambda: Classifier(
        PointTransformerV3(4, [2, 1], [16, 32], [], **PTV3_SETTINGS), 5, **HEAD_SETTINGS
    ),
    "spunet": lambda: Segmenter(SpUNet(4, 16, [1, 1], [16, 32], [2, 1], [16, 24], bn_momentum=0.1), 5),
    "ptv2": lambda: Segmenter(
        PointTransformerV2(4, [1, 2], [8, 16], [4, 6], dec_depths=[1], dec_channels=[8], **PTV2_SETTINGS), 5
    ),
    "oacnns": lambda: Segmenter(OACNNs(4, 8, [1, 1], [8, 16], [[2, 3], [1, 2]], [16, 8], bn_momentum=0.1), 5),
    "pointnet2": lambda: Classifier(
        PointNet2(4, [16, 6], [0.3, 0.6], [8, 6], [[8, 8], [8, 16]], [16, 32]), 5, **HEAD_SETTINGS
    ),
    "pointgroup": lambda: PointGroup(SpUNet(4, 16, [1], [16], [1], [16], bn_momentum=0.1), 5),
    "dcp": lambda: DCP(neighbors=6, widths=[8, 16], channels=32, heads=2, hidden=32),
}


def sample_uniform(name, shape, low=-1.0, high=1.0):
    """Returns float32 values that depend only on `name`. NumPy never changes `RandomState`'s stream."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.uniform(low, high, tuple(shape))).float()


def flatten_output(output):
    """Concatenates a tensor, or nested tuples of tensors, to one row for each point or cloud."""
    if isinstance(output, torch.Tensor):
        return output.flatten(1)
    return torch.cat([flatten_output(part) for part in output], 1)


class TinyNetwork:
    """The model and the inputs of one entry of `MODEL_FACTORIES`."""

    def __init__(self, name):
        self.name = name
        self.golden_path = GOLDEN_DIRECTORY / f"{name}.npz"

    def build_model(self):
        model = MODEL_FACTORIES[self.name]()
        for key, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if tensor.ndim > 1:
                tensor.copy_(sample_uniform(key, tensor.shape) * (3 / tensor[0].numel()) ** 0.5)
            elif key.endswith(("weight", "running_var")):
                tensor.copy_(sample_uniform(key, tensor.shape, 0.5, 1.5))
            else:
                tensor.copy_(sample_uniform(key, tensor.shape, -0.2, 0.2))
        return model

    def make_inputs(self, device, cloud_indices=(0, 1, 2, 3)):
        if self.name == "dcp":
            source = torch.stack([sample_uniform(f"source/{index}", (32, 3)) for index in cloud_indices])
            noise = torch.stack([sample_uniform(f"noise/{index}", (32, 3)) for index in cloud_indices])
            return source.to(device), (source + 0.1 * noise).flip(1).to(device)
        clouds = []
        for index in cloud_indices:
            size = CLOUD_SIZES[index]
            cells = sample_uniform(f"cells/{index}", [GRID_EDGE**3]).argsort(stable=True)[:size]
            grid = torch.stack(torch.unravel_index(cells, (GRID_EDGE,) * 3), 1).int()
            coord = (grid + sample_uniform(f"coord/{index}", (size, 3), 0, 1)) / GRID_EDGE
            feat = sample_uniform(f"feat/{index}", (size, 4))
            clouds.append(PointBatch(coord=coord, grid=grid, feat=feat, offset=torch.tensor([size])))
        return (PointBatch.cat(clouds).to(device),)

    def compute_results(self, model, inputs):
        """Returns the training output, two numbers for each gradient, and then the evaluation output.

        The loss is a sum over the rows, so the gradient projections of several ranks add up.
        """
        train_output = flatten_output(model.train()(*inputs))
        train_output.sin().sum().backward()
        with torch.no_grad():
            eval_output = flatten_output(model.eval()(*inputs))
        gradients = {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}
        projections = [
            (grad * sample_uniform(f"grad/{name}", grad.shape)).sum() for name, grad in gradients.items()
        ]
        return {
            "train_output": train_output.detach().cpu().numpy(),
            "eval_output": eval_output.cpu().numpy(),
            "parameter_names": np.array(list(gradients)),
            "gradient_norms": torch.stack([grad.norm() for grad in gradients.values()]).numpy(),
            "gradient_projections": torch.stack(projections).numpy(),
        }

    def assert_matches_golden(self, results):
        """Compares each entry of `results` with the stored one."""
        with np.load(self.golden_path) as file:
            expected = dict(file)
        # Rounding can flip a ReLU or a maximum, which changes a gradient far more than an output. The
        # second term covers biases that a BatchNorm cancels, whose gradient is only rounding error.
        gradient_tolerance = 2e-2 * expected["gradient_norms"] + 1e-5 * expected["gradient_norms"].max()
        for key, actual in results.items():
            if key == "parameter_names":
                assert actual.tolist() == expected[key].tolist()
            elif key.startswith("gradient"):
                is_close = np.abs(actual - expected[key]) <= gradient_tolerance
                assert is_close.all(), f"{key} differ for {expected['parameter_names'][~is_close]}"
            else:
                np.testing.assert_allclose(actual, expected[key], rtol=2e-4, atol=5e-4, err_msg=key)


@pytest.fixture(params=MODEL_FACTORIES)
def tiny_network(request):
    return TinyNetwork(request.param)
