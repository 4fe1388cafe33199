"""Runs a densification strategy within the device's memory limit."""

import logging
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from pointlight.errors import InputError
from pointlight.models.splatting import GaussianModel, Population, Strategy
from pointlight.seeding import derive_seed
from pointlight.structures.camera import count_mean_pixels
from pointlight.tasks.splatting import Splatting

log = logging.getLogger(__name__)

_RASTERIZER_BYTES = 500  # a conservative estimate of the rasterizer's buffers for one Gaussian


class Densification(Callback):
    """Calls `strategy` before every optimizer step of a `Splatting` task.

    Args:
        max_count: growth stops at this many Gaussians.
        memory_share: growth also stops where the run would fill this fraction of the available memory.
    """

    def __init__(self, strategy: Strategy, max_count: int | None = None, memory_share: float = 0.85) -> None:
        if not 0 < memory_share <= 1:
            raise ValueError(f"memory_share must lie in (0, 1], not {memory_share}")
        if max_count is not None and max_count < 1:
            raise ValueError(f"max_count must be null or at least 1, not {max_count}")
        self.strategy = strategy
        self.max_count = max_count
        self.memory_share = memory_share
        self._initial_count = 0

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        # With `state_dict`, Lightning would refuse a second Densification. All store the same count.
        if "callbacks" in checkpoint:
            checkpoint["callbacks"][self.state_key] = {"initial_count": self._initial_count}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._initial_count = state_dict["initial_count"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, Splatting):
            raise InputError(f"Densification needs a Splatting task, not {type(pl_module).__name__}")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        model = pl_module.model
        device = pl_module.device
        if trainer.global_step == 0 or not self._initial_count:
            self._initial_count = model.count
        self._population = Population(
            model,
            trainer.optimizers[0],
            lambda requested_count: self._limit_growth(model, requested_count),
            bool(pl_module.background.all()),
            pl_module.max_steps,
            lambda: count_mean_pixels(trainer.datamodule.train_cameras),
            pl_module.track_pixel_statistics,
            self._initial_count,
        )
        self._generator = torch.Generator(device)
        self._peak_count = 0
        self._has_warned = False
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def on_view_start(self, trainer: Trainer, task: Any) -> None:
        step = trainer.global_step
        self._generator.manual_seed(derive_seed(task.seed, "densify", step))
        self.strategy.update(self._population, step, self._generator)

    def _limit_growth(self, model: GaussianModel, requested_count: int) -> int:
        """Returns how many of `requested_count` new Gaussians fit `max_count` and the memory limit."""
        # Each parameter has two moments, and a copy while it is rebuilt.
        value_count = sum(parameter.shape[1:].numel() for parameter in model.parameters())
        bytes_per_gaussian = 16 * value_count + _RASTERIZER_BYTES
        self._peak_count = max(self._peak_count, model.count)
        free_bytes = self._estimate_free_bytes(model.means.device, self._peak_count * bytes_per_gaussian)
        capacity = self._peak_count + int(free_bytes / bytes_per_gaussian)
        limit = capacity if self.max_count is None else min(capacity, self.max_count)
        if model.count + requested_count > limit and not self._has_warned:
            cause = f"the memory of {model.means.device}" if limit == capacity else "max_count"
            count = max(limit, model.count)
            log.warning(
                "The scene stops growing at %s Gaussians, which is what %s allows", f"{count:,}", cause
            )
            self._has_warned = True
        return max(0, min(requested_count, limit - model.count))

    def _estimate_free_bytes(self, device: torch.device, expected_bytes: int) -> float:
        """Returns the memory limit minus the larger of the run's peak usage and `expected_bytes`."""
        if device.type != "cuda":
            resident_bytes = psutil.Process().memory_info().rss
            usable = psutil.virtual_memory().available + resident_bytes
            return self.memory_share * usable - max(resident_bytes, expected_bytes)
        peak = torch.cuda.max_memory_allocated(device)
        reserved = torch.cuda.memory_reserved(device)
        free, total = torch.cuda.mem_get_info(device)
        if reserved > 2 * peak + 2**31:  # grown tensors do not fit the allocator's cached blocks
            torch.cuda.empty_cache()
        usable = min(free + reserved, total * torch.cuda.get_per_process_memory_fraction(device))
        return self.memory_share * usable - max(peak, expected_bytes)
