import pytest
import torch
from torch import nn

from cuda_ops.running_statistics import RunningStatistics


@pytest.mark.parametrize("update_count", [0, 1, 3])
def test_raised_momentum_gives_the_statistics_of_a_layer_with_that_momentum(device, update_count):
    settings = [(5, 0.01), (300, 0.05), (1, 0.5)]
    norms = [nn.BatchNorm1d(channels, momentum=momentum).to(device) for channels, momentum in settings]
    expected = [
        nn.BatchNorm1d(channels, momentum=max(momentum, 0.2)).to(device) for channels, momentum in settings
    ]
    statistics = RunningStatistics(norms)
    for _ in range(2):
        statistics.record_values()
        for norm, expected_norm in zip(norms, expected, strict=True):
            x = 2 + torch.randn(9, norm.num_features, device=device)
            for _ in range(update_count):
                norm(x)
                expected_norm(x)
        statistics.raise_momentum(0.2)
        norms[0].running_mean = norms[0].running_mean.clone()
    torch.testing.assert_close(
        [norm.state_dict() for norm in norms], [norm.state_dict() for norm in expected]
    )


def test_float64_statistics_raise_value_error():
    with pytest.raises(ValueError, match="float32"):
        RunningStatistics([nn.BatchNorm1d(3).double()]).record_values()
