"""Deep Closest Point (Wang and Solomon, ICCV 2019): a rigid fit to learned soft correspondences."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cuda_ops import dense, norm_relu_max
from cuda_ops.runtime.hooks import is_unmodified_module
from cuda_ops.runtime.precision import get_compute_dtype
from pointlight.errors import InputError
from pointlight.models.alignment import fit_rigid
from pointlight.models.layers import LayerNorm
from pointlight.models.validation import check_integers, check_not_empty
from pointlight.structures import Rigid


class PositionLinear(nn.Linear):
    """A linear layer that casts only its output under autocast, since bf16 would quantize the coordinates."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = get_compute_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x).to(dtype)


class DGCNN(nn.Module):
    """Maps (B, N, 3) to (B, N, channels): an MLP on the edges of one kNN graph, pooled after each layer."""

    def __init__(self, neighbors: int, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.neighbors = neighbors
        self.linears = nn.ModuleList([PositionLinear(6, widths[0], bias=False)])
        self.linears.extend(nn.Linear(*sizes, bias=False) for sizes in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths)
        self.fuse = nn.Sequential(
            nn.Linear(sum(widths), channels, bias=False), nn.BatchNorm1d(channels), nn.ReLU(inplace=True)
        )

    def forward(self, coord: Tensor) -> Tensor:
        index, _ = dense.knn(coord, min(self.neighbors, coord.shape[1]))
        neighbor_coord = coord[:, None].take_along_dim(index[..., None], 2)
        center_coord = coord[:, :, None].expand_as(neighbor_coord)
        edge_features: Tensor | None = torch.cat([neighbor_coord, center_coord], 3).flatten(0, 1)
        pooled_features = []
        for linear, norm in zip(self.linears, self.norms, strict=True):
            is_last = norm is self.norms[-1]
            edge_features, pooled = norm_relu_max(linear(edge_features), norm, keep=not is_last)
            pooled_features.append(pooled)
        return self.fuse(torch.cat(pooled_features, 1)).unflatten(0, coord.shape[:2])


class Attention(nn.Module):
    """Attention from each cloud's rows of `x` to its rows of `memory`. Both are (cloud_count * N, C)."""

    def __init__(self, channels: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, x: Tensor, memory: Tensor, cloud_count: int) -> Tensor:
        query = self._split_heads(self.query(x), cloud_count)
        key = self._split_heads(self.key(memory), cloud_count)
        value = self._split_heads(self.value(memory), cloud_count)
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.out(attended.transpose(1, 2).reshape(x.shape))

    def _split_heads(self, x: Tensor, cloud_count: int) -> Tensor:
        return x.view(cloud_count, len(x) // cloud_count, self.head_count, -1).transpose(1, 2)


def _make_mlp(channels: int, hidden_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(channels, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, channels)
    )


def _add_and_normalize(norm: nn.Module, x: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x + branch` and its norm, as one fused operator if `norm` is an unmodified `LayerNorm`."""
    if is_unmodified_module(norm, LayerNorm):
        return cast(LayerNorm, norm).forward_with_residual(x, branch)
    x = x + branch
    return x, norm(x)


class CoAttention(nn.Module):
    """One pre-norm encoder-decoder Transformer layer, in which each cloud's memory is the other cloud."""

    def __init__(self, channels: int, head_count: int, hidden_channels: int) -> None:
        super().__init__()
        self.encoder_attention = Attention(channels, head_count)
        self.encoder_mlp = _make_mlp(channels, hidden_channels)
        self.self_attention = Attention(channels, head_count)
        self.cross_attention = Attention(channels, head_count)
        self.decoder_mlp = _make_mlp(channels, hidden_channels)
        self.encoder_norms = nn.ModuleList(LayerNorm(channels) for _ in range(3))
        self.decoder_norms = nn.ModuleList(LayerNorm(channels) for _ in range(4))

    def forward(self, embedding: Tensor) -> Tensor:
        """`embedding` is (2B, N, C): the B source clouds, then their B targets."""
        cloud_count = len(embedding)
        x = embedding.flatten(0, 1)
        memory = self._run_encoder(x, cloud_count).roll(len(x) // 2, 0)
        return self._run_decoder(x, memory, cloud_count).view_as(embedding)

    def _run_encoder(self, x: Tensor, cloud_count: int) -> Tensor:
        attention_norm, mlp_norm, output_norm = self.encoder_norms
        normed = attention_norm(x)
        x, normed = _add_and_normalize(mlp_norm, x, self.encoder_attention(normed, normed, cloud_count))
        _, normed = _add_and_normalize(output_norm, x, self.encoder_mlp(normed))
        return normed

    def _run_decoder(self, x: Tensor, memory: Tensor, cloud_count: int) -> Tensor:
        attention_norm, cross_norm, mlp_norm, output_norm = self.decoder_norms
        normed = attention_norm(x)
        x, normed = _add_and_normalize(cross_norm, x, self.self_attention(normed, normed, cloud_count))
        x, normed = _add_and_normalize(mlp_norm, x, self.cross_attention(normed, memory, cloud_count))
        _, normed = _add_and_normalize(output_norm, x, self.decoder_mlp(normed))
        return normed


class DCP(nn.Module):
    """Estimates the rigid transform from a source cloud to a target cloud.

    Args:
        neighbors: the number of neighbors in DGCNN's kNN graph.
        widths: the widths of DGCNN's edge layers.
        channels: the width of the embedding.
        transformer: True is the paper's DCP-v2, and False its DCP-v1.
        heads: the number of attention heads of the Transformer.
        hidden: the hidden width of the Transformer's MLPs.
        centre: subtract each cloud's mean before embedding it, which makes the embedding
            translation-invariant.
    """

    def __init__(
        self,
        neighbors: int = 20,
        widths: Sequence[int] = (64, 64, 128, 256),
        channels: int = 512,
        transformer: bool = True,
        heads: int = 4,
        hidden: int = 1024,
        centre: bool = False,
    ) -> None:
        super().__init__()
        check_not_empty(widths=widths)
        check_integers(1, neighbors=neighbors, widths=widths, channels=channels, heads=heads, hidden=hidden)
        if transformer and channels % heads:
            raise InputError(f"channels={channels} must be a multiple of heads={heads}")
        self.centre = centre
        self.backbone = DGCNN(neighbors, widths, channels)
        self.transformer = CoAttention(channels, heads, hidden) if transformer else None

    def forward(self, source: Tensor, target: Tensor) -> tuple[Rigid, Tensor]:
        """Returns the transforms between (B, N, 3) clouds, and the (B, N, N) log-probabilities of matches."""
        if source.shape != target.shape:
            raise ValueError(f"source has shape {tuple(source.shape)}, but target {tuple(target.shape)}")
        clouds = torch.cat([source, target])
        if self.centre:
            clouds = clouds - clouds.mean(1, keepdim=True)
        embedding = self.backbone(clouds)
        embedding = embedding + (self.transformer(embedding) if self.transformer else embedding)
        query, key = embedding.chunk(2)
        # The softmax is invariant to the keys' mean. Subtracting it keeps the scores small enough for bf16.
        key = (key - key.mean(1, keepdim=True)) * key.shape[2] ** -0.5
        log_match = (query @ key.mT).log_softmax(2, dtype=torch.float32)
        with torch.autocast(source.device.type, enabled=False):
            return fit_rigid(source, log_match.exp() @ target), log_match
