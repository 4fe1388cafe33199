"""The base class of pointlight's LightningModules."""

from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule

import pointlight
from pointlight.io.checkpoint import has_checkpoint_metadata


class Task(LightningModule):
    """A LightningModule whose checkpoints hold the config that rebuilds it, with any Trainer.

    Attributes:
        checkpoint_metadata: the format version, config and data description; set by `build_task`.
    """

    checkpoint_metadata: dict[str, Any] | None = None

    def find_unused_settings(self) -> list[str]:
        """Returns the keys under `task` that have no effect on this model, such as `lr_scales.block`."""
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.checkpoint_metadata is not None:
            checkpoint["pointlight"] = self.checkpoint_metadata

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **arguments: Any,
    ) -> Self:
        """Rebuilds the task from the checkpoint's config. `arguments` replace constructor arguments.

        A checkpoint without a config needs every constructor argument, as with any LightningModule.
        """
        if not has_checkpoint_metadata(checkpoint_path):
            return super().load_from_checkpoint(
                checkpoint_path, map_location, strict=strict, weights_only=weights_only, **arguments
            )
        task = pointlight.load_task(checkpoint_path, task_class=cls, strict=strict is not False, **arguments)
        return task.train().to(map_location or "cpu")
