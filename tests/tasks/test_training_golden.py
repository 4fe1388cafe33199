"""Thirty steps of Pointcept's ScanNet recipe on a small PTv3, through the Lightning task."""

from functools import partial

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from pointlight import PointBatch
from pointlight.interop.pointcept import translate_state_dict
from pointlight.models import CrossEntropy, Lovasz, OneCycleLR, PointTransformerV3, Segmenter
from pointlight.tasks import Segmentation


class LossRecorder(Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_index):
        self.losses.append(outputs["loss"].item())


def test_training_matches_pointcept_losses_and_logits(find_test_data, device, tmp_path):
    with np.load(find_test_data("golden/ptv3_training_v1.7.npz")) as file:
        arrays = {key: torch.from_numpy(array) for key, array in file.items()}
    weights = {key.removeprefix("weights/"): array for key, array in arrays.items() if "weights/" in key}
    batch = PointBatch(
        **{key: arrays[key] for key in ("coord", "grid", "feat", "offset")}, label=arrays["segment"]
    )
    initial_model, translation = translate_state_dict(weights, version="1.7", patch_size=64)
    task = Segmentation(
        {"classes": list("abcdefgh"), "input": {"grid_size": 0.02, "features": ["color", "normal"]}},
        backbone=partial(PointTransformerV3, **translation.arguments, drop_path=0, shuffle_orders=False),
        head=Segmenter,
        losses={"cross_entropy": CrossEntropy(), "lovasz": Lovasz()},
        optimizer=partial(torch.optim.AdamW, lr=6e-3, weight_decay=0.05, fused=True),
        lr_scales={"block": 0.1},
        schedule=partial(OneCycleLR, warmup=0.2),
    )
    task.model.load_state_dict(initial_model.state_dict())

    recorder = LossRecorder()
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        callbacks=[recorder],
        default_root_dir=tmp_path,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, DataLoader([batch] * len(arrays["losses"]), batch_size=None))

    torch.testing.assert_close(torch.tensor(recorder.losses), arrays["losses"], atol=3e-4, rtol=0)
    with torch.no_grad():
        logits = task.to(device).eval()(batch.to(device)).cpu()
    # Biases that a BatchNorm cancels have only rounding error as their gradient. Adam turns that into
    # full-size steps, which the running means lag behind, so the evaluation logits need a wide tolerance.
    torch.testing.assert_close(logits, arrays["logits"], atol=0.5, rtol=0)
