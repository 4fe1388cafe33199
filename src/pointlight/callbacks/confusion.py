"""Logs the confusion matrix as an image."""

from collections.abc import Sequence

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from pointlight.callbacks.media_logging import log_image
from pointlight.tasks.labeling import LabelingTask

MAX_NAMED_CLASSES = 60  # With more classes, the image keeps its size and the axes show class indices.


def draw_confusion(counts: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Returns an (H, W, 3) uint8 image of (true, predicted) counts, normalized by row."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    size_inches = 3.5 + 0.16 * min(len(classes), MAX_NAMED_CLASSES)
    figure = Figure((size_inches + 1, size_inches), dpi=110, layout="constrained")
    axes = figure.subplots()
    fractions = (counts / counts.sum(1, keepdims=True).clip(min=1)).astype(np.float32)
    heatmap = axes.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, interpolation="nearest", interpolation_stage="data"
    )
    figure.colorbar(heatmap, label="fraction of the true class", shrink=0.7)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= MAX_NAMED_CLASSES:
        axes.set_xticks(range(len(classes)), classes, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(classes)), classes, fontsize=8, parse_math=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


class ConfusionMatrixLogger(Callback):
    """Logs the test's confusion matrix as `test/confusion`, for a `LabelingTask`."""

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, LabelingTask):
            return
        counts = pl_module.confusion.compute().cpu().numpy()
        if counts.any():
            log_image(
                trainer, f"{pl_module.test_prefix}/confusion", draw_confusion(counts, pl_module.classes)
            )
