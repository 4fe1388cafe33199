import re

import numpy as np
import pytest
import torch

from pointlight import PointBatch
from pointlight.errors import InputError
from pointlight.interop import load_pointcept

GOLDEN_FILES = [
    ("ptv3_segmenter", "1.7"),
    ("ptv3_segmenter", "1.5.1"),
    ("ptv3_classifier", "1.7"),
    ("spunet_segmenter", "1.7"),
    ("sonata_encoder", None),
    ("utonia_encoder", None),
    ("sonata_segmenter", None),
    ("litept_segmenter", None),
]


@pytest.fixture
def read_golden(find_test_data):
    def read_file(name, version, device="cpu"):
        path = find_test_data(f"golden/{name}_v{version}.npz" if version else f"golden/{name}.npz")
        arrays = {key: torch.from_numpy(array) for key, array in np.load(path).items() if key != "config"}
        weights = {
            key.removeprefix("weights/"): array for key, array in arrays.items() if key.startswith("weights/")
        }
        batch = PointBatch(**{key: arrays[key] for key in ("coord", "grid", "feat", "offset")})
        return weights, batch.to(device), arrays.get("logits", arrays.get("features")).to(device)

    return read_file


@pytest.mark.parametrize(("name", "version"), GOLDEN_FILES)
@torch.no_grad()
def test_logits_match_pointcept_for_batch_and_single_clouds(read_golden, device, name, version):
    weights, batch, logits = read_golden(name, version, device)
    model = load_pointcept(weights, version=version, patch_size=64).to(device)
    cloud_rows = torch.arange(len(batch.coord), device=device).split(batch.counts.tolist())
    single_logits = torch.cat(
        [model(batch.select(rows, rows.new_tensor([len(rows)]))) for rows in cloud_rows]
    )
    assert (model(batch) - logits).abs().max() < 1e-3
    assert (single_logits - logits).abs().max() < 1e-3


@torch.no_grad()
def test_ddp_prefix_is_removed(read_golden):
    weights, batch, logits = read_golden("ptv3_classifier", "1.7")
    model = load_pointcept(
        {f"module.{key}": value for key, value in weights.items()}, version="v1.7.0", patch_size=64
    )
    assert (model(batch) - logits).abs().max() < 1e-3


def test_position_bias_table_is_split_by_axis(read_golden):
    weights, _, _ = read_golden("ptv3_classifier", "1.7")
    for name in [name for name in weights if name.endswith("attn.proj.bias")]:
        head_count = len(weights[name]) // 16
        weights[name.replace("proj.bias", "rpe.rpe_table")] = torch.arange(93.0)[:, None].expand(
            -1, head_count
        )
    table = (
        load_pointcept(weights, version="1.7", patch_size=128)
        .backbone.encoder[0]
        .blocks[0]
        .attention.bias_table
    )
    assert table[:, 0, 0].tolist() == [0, 31, 62]
    with pytest.raises(InputError, match="patch_size=1024"):
        load_pointcept(weights, version="1.7")


def test_unsupported_weights_or_settings_raise_input_error(read_golden):
    weights, _, _ = read_golden("ptv3_classifier", "1.7")
    with pytest.raises(InputError, match="release"):
        load_pointcept(weights, version="latest")
    with pytest.raises(InputError, match="Pointcept"):
        load_pointcept({"fc.weight": torch.zeros(2, 2)}, version="1.7")
    with pytest.raises(InputError, match="extra"):
        load_pointcept(weights | {"backbone.extra": torch.zeros(1)}, version="1.7")
    with pytest.raises(InputError, match="patch_size"):
        load_pointcept(weights, version="1.7", patch_size=0)


@torch.no_grad()
def test_pretraining_checkpoint_gives_the_student_and_takes_a_linear_head(read_golden):
    weights, batch, features = read_golden("utonia_encoder", None)
    state = {f"module.teacher.backbone.{key}": value * 0 for key, value in weights.items()}
    state |= {f"module.student.backbone.{key}": value for key, value in weights.items()}
    state["module.student.mask_head.weight"] = torch.zeros(2, 2)
    head = {"seg_head.weight": torch.randn(5, 144) / 12, "seg_head.bias": torch.randn(5)}
    model = load_pointcept({"state_dict": state}, patch_size=64, head={"config": {}, "state_dict": head})
    expected = features @ head["seg_head.weight"].T + head["seg_head.bias"]
    assert (model(batch) - expected).abs().max() < 1e-3
    with pytest.raises(InputError, match="only a linear probe's head"):
        load_pointcept(head)
    with pytest.raises(InputError, match="only seg_head"):
        load_pointcept(weights, head=weights)


@torch.no_grad()
def test_ppt_uses_the_norms_and_class_embeddings_of_the_selected_dataset(read_golden):
    weights, batch, projected = read_golden("ptv3_segmenter", "1.7")
    embeddings = torch.nn.functional.normalize(torch.randn(36, 8))
    state = {"class_embedding": embeddings, "logit_scale": torch.tensor(2.0)}
    state["embedding_table.weight"] = torch.zeros(3, 256)
    for key, value in weights.items():
        module, _, tensor = key.rpartition(".")
        if re.search(r"(stem\.norm|norm\d?\.0|cpe\.2|up\.proj\w*\.1)$", module):
            state |= {f"{module}.norm.{index}.{tensor}": value + (index != 1) for index in range(3)}
        else:
            state[key.replace("seg_head", "proj_head")] = value
    rows = [0, 1, 4, 5, 6, 7, 8, 10, 19, 29, 30, 31, 32]
    expected = np.exp(2) * torch.cosine_similarity(projected[:, None], embeddings[rows], dim=2)
    model = load_pointcept(state, version="1.7", patch_size=64, dataset="s3dis")
    assert (model(batch) - expected).abs().max() < 1e-3
    with pytest.raises(InputError, match="dataset must be one of"):
        load_pointcept(state, version="1.7")
    with pytest.raises(InputError, match="dataset=s3dis has no effect"):
        load_pointcept(weights, version="1.7", dataset="s3dis")
    with pytest.raises(InputError, match="version"):
        load_pointcept(weights)
