import torch

from pointlight.metrics.average_precision import format_precision_table
from pointlight.metrics.confusion import ConfusionMatrix, format_class_table


def test_negative_labels_are_ignored(device):
    confusion = ConfusionMatrix(2).to(device)
    predicted, true = torch.tensor([[0, 1, 1, 0, 1], [0, 0, 1, -1, -100]], device=device)
    confusion.update(predicted, true)
    assert confusion.compute().tolist() == [[1, 1], [0, 1]]


def test_deterministic_mode_counts_many_classes_and_stays_enabled():
    labels = torch.arange(1000).repeat(1000)  # an (N, classes ** 2) intermediate would take 8 TB
    confusion = ConfusionMatrix(1000)
    torch.use_deterministic_algorithms(True)
    try:
        confusion.update(labels, labels)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(confusion.compute(), 1000 * torch.eye(1000).long())


def test_tables_keep_numeric_class_names_as_text():
    classes = ["007", "1e3"]
    class_table = format_class_table(torch.eye(2).long(), classes)
    precision_table = format_precision_table(dict.fromkeys(("map", "ap50", "ap25"), torch.ones(2)), classes)
    for table in (class_table, precision_table):
        assert [line.split()[:2] for line in table.splitlines()[1:]] == [["007", "100.0"], ["1e3", "100.0"]]
