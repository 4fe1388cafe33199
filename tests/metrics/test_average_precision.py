import numpy as np
import pytest
import torch

from pointlight.metrics.average_precision import AveragePrecision, summarize_precisions
from pointlight.structures import Instances

CLASSES = 4


def make_run_ids(random, point_count, max_length):
    """Returns an id for each point, constant over runs of random length."""
    return np.repeat(np.arange(point_count), 10 * random.randint(1, max_length // 10, point_count))[
        :point_count
    ]


def make_random_scene(seed, points=6000):
    """True objects are runs of points. Predictions are shifted, split, merged, mislabeled and tied."""
    random = np.random.RandomState(seed)
    true = make_run_ids(random, points, 500)
    label = random.randint(-1, CLASSES, points)
    label = np.where(random.rand(points) < 0.5, label, np.roll(label, 1))
    object_ids = np.where(label[true] < 0, -1, true * CLASSES + label[true])
    predicted_ids = np.roll(true, 10 * random.randint(6))
    predicted_ids = predicted_ids - (random.rand(points) < 0.2)[predicted_ids] * (predicted_ids > 0)
    predicted_ids = 2 * predicted_ids + (random.rand(points) < 0.3)[predicted_ids] * (
        make_run_ids(random, points, 300) % 2
    )
    ids, index = np.unique(predicted_ids, return_inverse=True)
    is_mislabeled = (random.rand(len(ids)) < 0.15) | (label[ids // 2] < 0)
    predicted = Instances(
        torch.from_numpy(np.where(make_run_ids(random, points, 100) % 11 == 0, -1, index)),
        torch.from_numpy(np.where(is_mislabeled, random.randint(CLASSES, size=len(ids)), label[ids // 2])),
        torch.from_numpy(random.randint(1, 20, len(ids)) / 32).float(),
    )
    return predicted, torch.from_numpy(object_ids)


def compute_precisions(*scenes, device="cpu"):
    metric = AveragePrecision(CLASSES).to(device)
    for predicted, object_ids in scenes:
        metric.update(Instances(*(part.to(device) for part in predicted)), object_ids.to(device))
    return torch.stack(list(summarize_precisions(metric.compute()).values()), dim=1)


def test_precisions_match_scannet_script(device):
    # AP, AP50 and AP25 of each class from ScanNet's evaluate_semantic_instance.py, for these scenes.
    expected = [
        [0.24842837, 0.46018649, 0.56874116],
        [0.22396671, 0.34990452, 0.77784134],
        [0.1565861, 0.38867899, 0.64344281],
        [0.20231145, 0.43946601, 0.57119007],
    ]
    torch.testing.assert_close(
        compute_precisions(*map(make_random_scene, range(8)), device=device), torch.tensor(expected).double()
    )


def make_scene(*segments):
    """Builds a scene from (points, true id, predicted id). Predictions have class 0 and falling scores."""
    sizes, object_ids, index = torch.tensor(segments).T
    count = int(index.max()) + 1
    predicted = Instances(
        index.repeat_interleave(sizes), torch.zeros(count).long(), 1 / torch.arange(1, count + 1)
    )
    return predicted, object_ids.repeat_interleave(sizes)


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        ([(100, 0, 0)], [1, 1, 1]),
        ([(100, 0, -1)], [0, 0, 0]),
        ([(100, 0, 0), (100, 0, -1)], [0, 0, 1]),  # an overlap of exactly 0.5 is not a match
        ([(99, 0, 0), (1, 0, -1)], [0, 0, 0]),  # the prediction is below min_points
        ([(200, -1, 0), (100, 0, 1)], [1, 1, 1]),  # a false object on void points is ignored
        ([(60, 4, 0), (60, 8, 0), (100, 0, 1)], [1, 1, 1]),  # and so is one on small objects
        ([(200, 1, 0), (100, 0, 1)], [0.25] * 3),  # but not one on another class
    ],
)
def test_matching_follows_benchmark_rules(segments, expected):
    result = compute_precisions(make_scene(*segments))
    assert result[0].tolist() == expected and result[2:].isnan().all()
