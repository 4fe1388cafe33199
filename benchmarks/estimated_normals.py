"""Prints a segmenter's mIoU with the test scenes' true normals, and with those that `predict` estimates.

python benchmarks/estimated_normals.py CKPT [data.root=DIR] [data.test_split=NAME]
"""

import sys

import torch

import pointlight
from pointlight.inference.scans import label_cloud
from pointlight.metrics.confusion import ConfusionMatrix
from pointlight.structures import PointCloud


def main(checkpoint: str, *overrides: str) -> None:
    run = pointlight.load_run(checkpoint, *overrides)
    test_set = run.data.test_set
    task = run.task.to("cuda" if torch.cuda.is_available() else "cpu")
    for normal_source in ("true", "estimated"):
        confusion = ConfusionMatrix(len(task.classes))
        for index in range(len(test_set)):
            scene = test_set[index]
            normal = scene.normal if normal_source == "true" else None
            cloud = PointCloud(coord=scene.coord, color=scene.color, intensity=scene.intensity, normal=normal)
            confusion.update(label_cloud(task, cloud).label, scene.label)
        metrics = task.compute_metrics(confusion.compute())
        print(f"{normal_source} normals: mIoU {metrics['miou']:.1%}, accuracy {metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
