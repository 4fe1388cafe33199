import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from pointlight.errors import InputError
from pointlight.models.layers import apply_norm
from pointlight.models.sync_norm import check_batchnorm_convertible, convert_sync_batchnorm


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rank_results_directory(request, tmp_path_factory):
    """Runs every tiny network on two ranks, which share one device and have unequal parts of the batch."""
    directory = tmp_path_factory.mktemp("ranks")
    worker = Path(__file__).with_name("sync_norm_worker.py")
    processes = [subprocess.Popen([sys.executable, worker, rank, request.param, directory]) for rank in "01"]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return directory


def test_two_ranks_match_golden_file_of_whole_batch(tiny_network, rank_results_directory):
    ranks = [dict(np.load(rank_results_directory / f"{tiny_network.name}_{rank}.npz")) for rank in range(2)]
    tiny_network.assert_matches_golden(
        {
            "train_output": np.concatenate([results["train_output"] for results in ranks]),
            "eval_output": np.concatenate([results["eval_output"] for results in ranks]),
            "gradient_projections": sum(results["gradient_projections"] for results in ranks),
        }
    )


def test_every_torch_sync_batchnorm_layer_is_called(tiny_network, device, monkeypatch):
    model = tiny_network.build_model().to(device)
    inputs = tiny_network.make_inputs(device)
    model(*inputs)  # fills any cache, such as a CUDA graph, that could refer to the original layers
    model.load_state_dict(tiny_network.build_model().state_dict())
    original_norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
    model = TorchSyncBatchNorm().apply(model)
    for norm in original_norms:
        norm.weight = None
        norm.running_mean = None

    # A hook would itself disable the fused operators, so the calls are recorded on the class.
    training_norms = set()
    forward = nn.SyncBatchNorm.forward

    def record_call(norm, x):
        if norm.training:
            training_norms.add(norm)
        return forward(norm, x)

    monkeypatch.setattr(nn.SyncBatchNorm, "forward", record_call)
    tiny_network.assert_matches_golden(tiny_network.compute_results(model, inputs))
    assert len(training_norms) == len(original_norms) > 0


def test_model_reverted_by_lightning_matches_golden_file(tiny_network, device):
    plugin = TorchSyncBatchNorm()
    model = plugin.revert(plugin.apply(tiny_network.build_model().to(device)))
    assert list(model.state_dict()) == list(tiny_network.build_model().state_dict())
    tiny_network.assert_matches_golden(tiny_network.compute_results(model, tiny_network.make_inputs(device)))


def test_model_reverted_on_cpu_runs_without_process_group(tiny_network):
    model = convert_sync_batchnorm(convert_sync_batchnorm(tiny_network.build_model()), on=False)
    tiny_network.assert_matches_golden(tiny_network.compute_results(model, tiny_network.make_inputs("cpu")))


def test_reverted_layer_uses_running_statistics_for_single_row(device):
    plugin = TorchSyncBatchNorm()
    norm = plugin.revert(plugin.apply(nn.BatchNorm1d(8, eps=1.0))).to(device)
    norm.running_mean.fill_(1)
    norm.running_var.fill_(3)
    output = apply_norm(norm, torch.full((1, 8), 7.0, device=device), "identity")
    assert output[0].tolist() == pytest.approx([3.0] * 8)


@pytest.mark.parametrize("function", [check_batchnorm_convertible, convert_sync_batchnorm])
def test_overridden_forward_raises_input_error(function):
    class ScaledNorm(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(InputError, match="scaled: ScaledNorm overrides forward"):
        function(nn.ModuleDict({"plain": nn.BatchNorm1d(4), "scaled": ScaledNorm(4)}))
