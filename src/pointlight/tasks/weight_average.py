"""The exponential moving average of a task's weights."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

_CURRENT_STATE_KEY = "current_model_state"  # as in the checkpoints of Lightning's `WeightAveraging`


class WeightAverage(Callback):
    """Averages the floating-point parameters and buffers, with the decay `min(decay, step / (step + 9))`.

    Validation, a checkpoint's `state_dict` and the module after `fit` have the average. Unlike Lightning's
    `EMAWeightAveraging`, it stays on the device, never synchronizes, and keeps frozen tensors exact.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._names: list[str] = []
        self._module_tensors: list[Tensor] = []
        self._other_tensors: list[Tensor] = []  # the average, or the current weights while swapped
        self._is_swapped = False
        self._step = 0
        self._loaded_state: dict[str, Tensor] | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        self._loaded_state = checkpoint.get(_CURRENT_STATE_KEY) if trainer.state.fn == "fit" else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = pl_module.state_dict()
        self._names = [
            name for name, value in state.items() if torch.is_tensor(value) and value.is_floating_point()
        ]
        self._module_tensors = [state[name] for name in self._names]
        self._other_tensors = [tensor.clone() for tensor in self._module_tensors]
        self._is_swapped = False
        if self._loaded_state is not None:
            pl_module.load_state_dict(self._loaded_state)
            self._loaded_state = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step > self._step:
            self._step = trainer.global_step
            decay = min(self.decay, self._step / (self._step + 9))
            torch._foreach_lerp_(self._other_tensors, self._module_tensors, 1 - decay)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._swap_tensors()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._swap_tensors()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_tensors()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        module_state = checkpoint["state_dict"]
        other_state = module_state | dict(zip(self._names, self._other_tensors, strict=True))
        checkpoint["state_dict"] = module_state if self._is_swapped else other_state
        checkpoint[_CURRENT_STATE_KEY] = other_state if self._is_swapped else module_state

    def _swap_tensors(self) -> None:
        """Exchanges values in place, which keeps CUDA graphs valid."""
        with torch.inference_mode(False):
            copies = [tensor.clone() for tensor in self._module_tensors]
            torch._foreach_copy_(self._module_tensors, self._other_tensors)
        self._other_tensors = copies
        self._is_swapped = not self._is_swapped
