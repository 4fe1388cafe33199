"""Models that combine a backbone with the layers that map its features to class logits."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cuda_ops
from cuda_ops.replay import replay_head
from cuda_ops.voxels import Groups
from pointlight.errors import InputError
from pointlight.models.layers import LayerNorm, Linear
from pointlight.models.validation import check_integers
from pointlight.structures import PointBatch


class Classifier(nn.Module):
    """Maps a `PointBatch` to (B, num_classes) logits with an MLP on the mean of each cloud's features.

    Args:
        backbone: maps a `PointBatch` to one with `backbone.out_channels` features.
        num_classes: the number of logits.
        hidden: the widths of the hidden layers.
        dropout: the dropout probability after each hidden layer.
        projection_channels: if given, LayerNorm, a linear layer and GELU map each row to this width first.
    """

    reduction = "mean"

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        hidden: Sequence[int] = (256, 128),
        dropout: float = 0.5,
        projection_channels: int | None = None,
    ) -> None:
        super().__init__()
        check_integers(1, hidden=hidden)
        self.backbone = backbone
        channels = _get_out_channels(backbone)
        self.projection: nn.Module = nn.Identity()
        if projection_channels is not None:
            check_integers(1, projection_channels=projection_channels)
            linear = Linear(channels, projection_channels)
            self.projection = nn.Sequential(LayerNorm(channels), linear, nn.GELU())
        widths = [projection_channels or channels, *hidden]
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise(widths):
            layers += [
                nn.Linear(in_channels, out_channels),
                nn.BatchNorm1d(out_channels),
                nn.ReLU(),
                nn.Dropout(dropout),
            ]
        self.head = nn.Sequential(*layers, nn.Linear(widths[-1], num_classes))

    def forward(self, batch: PointBatch) -> Tensor:
        output = self.backbone(batch)
        clouds = Groups.from_offset(output.offset, output.feat.shape[0])
        features = cuda_ops.pool(self.projection(output.feat), clouds, self.reduction)
        if not self.training or len(features) > 1:
            return replay_head(self.head, features, output.feat)
        # One row has no batch variance, so a BatchNorm that is not synchronized uses its running statistics.
        norms = [
            layer
            for layer in self.head.modules()
            if isinstance(layer, nn.BatchNorm1d) and layer.training and "forward" not in vars(layer)
        ]
        try:
            for norm in norms:
                norm.eval()
            return self.head(features)
        finally:
            for norm in norms:
                norm.train()


class MaxPoolClassifier(Classifier):
    """A `Classifier` on the maximum of each cloud's features, after a wide projection."""

    reduction = "max"

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        hidden: Sequence[int] = (512, 256),
        dropout: float = 0.5,
        projection_channels: int | None = 1024,
    ) -> None:
        super().__init__(backbone, num_classes, hidden, dropout, projection_channels)


class Segmenter(nn.Module):
    """Maps a `PointBatch` to (N, num_classes) logits with one linear layer on each point's features.

    Those are the backbone's output or, if its `has_decoder` is false, the result of its `extract_features`.
    """

    def __init__(self, backbone: nn.Module, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.reads_encoder = not getattr(backbone, "has_decoder", True)
        channels: Any = backbone.feature_channels if self.reads_encoder else _get_out_channels(backbone)
        self.head = Linear(channels, num_classes)

    def compute_point_features(self, batch: PointBatch) -> Tensor:
        """Returns the (N, C) input of `head`."""
        backbone: Any = self.backbone
        return backbone.extract_features(batch) if self.reads_encoder else backbone(batch).feat

    def forward(self, batch: PointBatch) -> Tensor:
        return self.head(self.compute_point_features(batch))


class EmbeddingSegmenter(Segmenter):
    """The head of Point Prompt Training: logits are scaled cosines between a projection and class embeddings.

    The embeddings are a buffer, which is random until an imported checkpoint sets it.
    """

    class_embedding: Tensor

    def __init__(self, backbone: nn.Module, num_classes: int, embedding_channels: int = 512) -> None:
        super().__init__(backbone, embedding_channels)
        self.logit_scale = nn.Parameter(torch.tensor(100.0).log())
        self.register_buffer("class_embedding", F.normalize(torch.randn(num_classes, embedding_channels)))

    def forward(self, batch: PointBatch) -> Tensor:
        projected = super().forward(batch)
        with torch.autocast(projected.device.type, enabled=False):  # the scale amplifies rounding errors
            return F.normalize(projected.float()) @ (self.class_embedding.T * self.logit_scale.exp())


class FeatureExtractor(nn.Module):
    """A backbone without a head. It maps a `PointBatch` to the result of `backbone.extract_features`.

    Args:
        num_classes: passed by a task that expects logits. Calling the module then raises `InputError`.
    """

    def __init__(self, backbone: nn.Module, num_classes: int | None = None) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.expects_logits = num_classes is not None

    def forward(self, batch: PointBatch) -> Tensor:
        if self.expects_logits:
            raise InputError(
                "this model is an encoder without a head, so it predicts no classes. "
                "Extract its features, or train a head on it with weights="
            )
        return self.backbone.extract_features(batch)


def _get_out_channels(backbone: nn.Module) -> int:
    out_channels = getattr(backbone, "out_channels", None)
    if not isinstance(out_channels, int):
        raise TypeError(
            f"the backbone {type(backbone).__name__} must define its feature width as the int `out_channels`"
        )
    return out_channels
