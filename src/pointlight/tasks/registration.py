"""Registration: the rigid motion between two clouds."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from pointlight.errors import InputError
from pointlight.metrics.pose_errors import PoseErrors
from pointlight.models.alignment import find_nearest_neighbors, icp
from pointlight.structures import InputSpec, Pair, Rigid
from pointlight.tasks.base import NetworkTask


class Registration(NetworkTask):
    """Trains a network on `Pair`s, and tests the network, the network refined by ICP, and ICP alone.

    Args:
        info: the DataModule's `describe()`.
        model: takes (B, N, 3) sources and targets, and returns a `Rigid` and log-probabilities of matches.
        match_weight: the factor on a cross-entropy against the true matches, which is added to the
            published loss on the motion.
        icp_iterations: the iteration limit of ICP. With 0, neither refinement nor the baseline runs.
        **kwargs: see `NetworkTask`.
    """

    def __init__(
        self,
        info: Mapping[str, Any],
        *,
        model: nn.Module,
        match_weight: float = 0.0,
        icp_iterations: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if match_weight < 0:
            raise InputError(f"task.match_weight must be at least 0, not {match_weight}")
        if not isinstance(icp_iterations, int) or icp_iterations < 0:
            raise InputError(f"task.icp_iterations must be an integer of at least 0, not {icp_iterations!r}")
        self.spec = InputSpec(**info["input"])
        self.model = model
        self.match_weight = match_weight
        self.icp_iterations = icp_iterations
        self.errors = PoseErrors()
        self.refined_errors = PoseErrors()
        self.icp_errors = PoseErrors()

    def forward(self, source: Tensor, target: Tensor) -> Rigid:  # type: ignore[override]
        """Returns the network's unrefined estimate for (B, N, 3) clouds."""
        return self.model(source, target)[0]

    def loss(self, batch: Pair) -> Tensor:
        source = batch.src.mT
        target = batch.tgt.mT
        # The search synchronizes, so it runs before the network's kernels are queued.
        matches = find_nearest_neighbors(batch.motion.apply(source), target)[0] if self.match_weight else None
        motion, match_log_probs = self.model(source, target)
        # For rotations, the first term equals the paper's mean square of (R^T R_ab - I).
        terms = {
            "rotation": F.mse_loss(motion.rotation, batch.R_ab),
            "translation": F.mse_loss(motion.translation, batch.t_ab),
        }
        loss = terms["rotation"] + terms["translation"]
        if matches is not None:
            terms["match"] = -self.match_weight * match_log_probs.take_along_dim(matches[..., None], 2).mean()
            loss = loss + terms["match"]
        self.log_loss_terms(terms)
        return loss

    def predict_step(self, batch: Pair) -> Rigid:
        """Returns the network's estimate, refined by ICP."""
        source = batch.src.mT
        target = batch.tgt.mT
        return icp(source, target, self(source, target), self.icp_iterations)

    def validation_step(self, batch: Pair) -> None:
        self.errors.update(self(batch.src.mT, batch.tgt.mT), batch.motion)

    def test_step(self, batch: Pair) -> None:
        source = batch.src.mT.contiguous()
        target = batch.tgt.mT.contiguous()
        estimate = self(source, target)
        self.errors.update(estimate, batch.motion)
        if self.icp_iterations:
            self.refined_errors.update(icp(source, target, estimate, self.icp_iterations), batch.motion)
            self.icp_errors.update(icp(source, target, None, self.icp_iterations), batch.motion)

    def on_validation_epoch_end(self) -> None:
        self._log_errors("val/", self.errors)

    def on_test_epoch_end(self) -> None:
        self._log_errors(f"{self.test_prefix}/", self.errors)
        if self.icp_iterations:
            self._log_errors(f"{self.test_prefix}/refined_", self.refined_errors)
            self._log_errors(f"{self.test_prefix}/icp_", self.icp_errors)

    def _log_errors(self, prefix: str, errors: PoseErrors) -> None:
        for name, value in errors.compute().items():
            self.log(prefix + name, value, prog_bar=name == "rotation_mae")
        errors.reset()
