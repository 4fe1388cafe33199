"""The base class of classification and segmentation: logits, summed losses and a confusion matrix."""

import inspect
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from pointlight.data.module import PointDataModule
from pointlight.errors import InputError
from pointlight.metrics.confusion import ConfusionMatrix
from pointlight.models.losses import compute_balanced_weights
from pointlight.structures import InputSpec, PointBatch
from pointlight.tasks.base import NetworkTask

log = logging.getLogger(__name__)

_OPTIONAL_LOSS_INPUTS = ("batch", "features")


def _is_loss_enabled(loss: nn.Module) -> bool:
    weight = getattr(loss, "weight", None)  # torch's own losses store their class weights under this name
    return isinstance(weight, Tensor) or weight != 0


class LabelingTask(NetworkTask):
    """Predicts a class for each cloud or each point.

    Args:
        info: the DataModule's `describe()`.
        backbone: takes `in_channels`.
        head: takes the backbone and `num_classes`, and returns the whole model.
        losses: named modules `(logits, labels) -> scalar`, which are summed; None or a `weight` of 0
            disables one. A `forward` with a parameter named `batch` also gets the `PointBatch`, and one with
            `features` gets the input of `model.head`, which has a row for each row of `logits`.
        **kwargs: see `NetworkTask`.
    """

    def __init__(
        self,
        info: Mapping[str, Any],
        *,
        backbone: Callable[..., nn.Module],
        head: Callable[..., nn.Module],
        losses: Mapping[str, nn.Module | None],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.classes: list[str] = list(info["classes"])
        if not self.classes:
            raise InputError(f"{type(self).__name__} needs classes, and the data has none (data.labeled)")
        self.spec = InputSpec(**info["input"])
        self.model = head(backbone(in_channels=self.spec.channels), num_classes=len(self.classes))
        enabled_losses = {
            name: loss for name, loss in losses.items() if loss is not None and _is_loss_enabled(loss)
        }
        self.losses = nn.ModuleList(enabled_losses.values())
        self._loss_inputs = {
            name: [key for key in _OPTIONAL_LOSS_INPUTS if key in inspect.signature(loss.forward).parameters]
            for name, loss in enabled_losses.items()
        }
        self._needs_features = any("features" in keys for keys in self._loss_inputs.values())
        if self._needs_features and not isinstance(getattr(self.model, "head", None), nn.Module):
            raise InputError(
                f"task.losses: `features` is the input of the submodule `head`, which "
                f"{type(self.model).__name__} lacks"
            )
        if not self.losses:
            raise InputError("task.losses holds no loss with a weight above 0")
        for loss in self.losses:
            weights = getattr(loss, "class_weights", None)
            if weights is not None and len(weights) != len(self.classes):
                raise InputError(
                    f"{len(weights)} class_weights do not fit the data's {len(self.classes)} classes"
                )
        self.confusion = ConfusionMatrix(len(self.classes))

    @abstractmethod
    def get_labels(self, batch: PointBatch) -> Tensor:
        """Returns the true class of each row of the model's output."""

    @abstractmethod
    def compute_probabilities(self, batch: PointBatch) -> Tensor:
        """Returns the class probabilities of a raw batch, from one forward pass."""

    def predict_step(self, batch: PointBatch) -> Tensor:
        """Returns the class probabilities that testing and prediction use."""
        return self.compute_probabilities(batch)

    def compute_metrics(self, confusion: Tensor) -> dict[str, Tensor]:
        """Returns the metrics of a confusion matrix whose rows are the true classes."""
        true_positives = confusion.diagonal().double()
        support = confusion.sum(1)
        return {
            "accuracy": true_positives.sum() / support.sum().clamp(min=1),
            "mean_accuracy": (true_positives / support).nanmean(),
        }

    def setup(self, stage: str) -> None:
        data: Any = getattr(self.trainer, "datamodule", None)
        if not getattr(data, "labeled", True):
            raise InputError(f"{type(self).__name__} needs labels, so data.labeled must be true")
        if hasattr(data, "describe"):
            self._check_data(data)
        if stage == "fit":
            self._balance_class_weights(data)

    def _balance_class_weights(self, data: Any) -> None:
        """Sets the `class_weights` of the losses that have `class_weights="balanced"`."""
        losses = [loss for loss in self.losses if getattr(loss, "is_balanced", False)]
        if not losses:
            return
        if not isinstance(data, PointDataModule):
            raise InputError("class_weights=balanced needs a PointDataModule, to count its training labels")
        counts = torch.zeros(len(self.classes), dtype=torch.int64)
        for index in range(len(data.train_set)):
            labels = self.get_labels(data.train_set.load([index]))
            counts += labels[labels >= 0].bincount(minlength=len(counts))
        weights = compute_balanced_weights(counts)
        entries = (f"{name} {weight:.3g}" for name, weight in zip(self.classes, weights, strict=True))
        log.info("Balanced class weights: %s", ", ".join(entries))
        for loss in losses:
            loss.class_weights = weights.to(self.device)

    def _check_data(self, data: Any) -> None:
        # `describe()` also lists the training split, which the data of an evaluation may lack.
        is_point_data = isinstance(data, PointDataModule)
        info = {"classes": data.classes, "input": asdict(data.spec)} if is_point_data else data.describe()
        if list(info["classes"]) != self.classes:
            raise InputError(
                f"the model's {len(self.classes)} classes are not the data's {len(info['classes'])}, "
                "or not in the same order (data.classes)"
            )
        for key in ("up", "units"):
            if (expected := getattr(self.spec, key)) != info["input"][key]:
                raise InputError(f"the model expects {key}={expected}, but the data has {info['input'][key]}")

    def loss(self, batch: PointBatch) -> Tensor:
        with self.collect_loss_inputs(batch) as inputs:
            logits = self(batch)
        return self.compute_class_loss(logits, self.get_labels(batch), **inputs)

    @contextmanager
    def collect_loss_inputs(self, batch: PointBatch) -> Iterator[dict[str, Any]]:
        """Yields the `inputs` of `compute_class_loss`. A call of the model in the block adds `features`."""
        inputs: dict[str, Any] = {"batch": batch}
        if not self._needs_features:
            yield inputs
            return
        head = self.model.get_submodule("head")
        with head.register_forward_pre_hook(lambda _, arguments: inputs.update(features=arguments[0])):
            yield inputs

    def compute_class_loss(self, logits: Tensor, labels: Tensor, **inputs: Any) -> Tensor:
        """Returns the sum of `losses`, and logs each. A loss gets those of `inputs` that it names."""
        terms = {
            name: loss(logits, labels, **{key: inputs[key] for key in keys if key in inputs})
            for (name, keys), loss in zip(self._loss_inputs.items(), self.losses, strict=True)
        }
        self.log_loss_terms(terms)
        first, *others = terms.values()
        return first if not others and first.ndim == 0 else torch.stack([first, *others]).sum()

    def on_validation_start(self) -> None:
        self.confusion.reset()

    def on_test_start(self) -> None:
        self.confusion.reset()

    def validation_step(self, batch: PointBatch) -> None:
        self.confusion.update(self.compute_probabilities(batch).argmax(1), self.get_labels(batch))

    def test_step(self, batch: PointBatch) -> None:
        self.confusion.update(self.predict_step(batch).argmax(1), self.get_labels(batch))

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking and not self.confusion.compute().any():
            raise InputError("nothing in the validation split has a label, so it cannot be scored")
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics(self.test_prefix)

    def _log_metrics(self, split: str) -> None:
        for name, value in self.compute_metrics(self.confusion.compute()).items():
            self.log(f"{split}/{name}", value, prog_bar="/" not in name)
