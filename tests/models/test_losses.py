import pytest
import torch
import torch.nn.functional as F

from pointlight.models.losses import CrossEntropy, Dice, Focal, Lovasz


@pytest.fixture(autouse=True, params=["default", "kernels"])
def select_implementation(request, monkeypatch):
    """The CPU runs the reference by default, and a GPU the kernels."""
    if request.param == "kernels":
        monkeypatch.setattr("cuda_ops.losses._uses_kernels", lambda _: True)


def make_logits_and_labels(device, ignore_index=-1):
    logits = torch.randn(60, 5, device=device, requires_grad=True)
    labels = torch.randint(4, (60,), device=device)  # class 4 is absent
    labels[::7] = ignore_index
    return logits, labels


def assert_same_loss(actual, expected, logits):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


@pytest.mark.parametrize("weights", [None, [1.0, 2.0, 0.5, 3.0, 1.5]])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("ignore_index", [-1, 2, 255])
def test_cross_entropy_matches_torch(device, weights, smoothing, ignore_index):
    logits, labels = make_logits_and_labels(device, ignore_index)
    actual = CrossEntropy(2.0, weights, smoothing, ignore_index).to(device)(logits, labels)
    weight = weights and logits.new_tensor(weights)
    expected = F.cross_entropy(logits, labels, weight, ignore_index=ignore_index, label_smoothing=smoothing)
    assert_same_loss(actual, 2 * expected, logits)


@pytest.mark.parametrize("ignore_index", [-1, 2])
def test_lovasz_equals_integral_of_jaccard_loss_over_thresholds(device, ignore_index):
    logits, labels = make_logits_and_labels(device, ignore_index)
    probabilities = logits.softmax(1)[labels != ignore_index]
    valid_labels = labels[labels != ignore_index]
    losses = []
    for label in valid_labels.unique():
        errors = ((valid_labels == label).float() - probabilities[:, label]).abs()
        thresholds = errors.sort().values
        is_error = errors >= thresholds[:, None]
        jaccard = is_error.sum(1) / (is_error | (valid_labels == label)).sum(1)
        losses.append((thresholds.diff(prepend=thresholds.new_zeros(1)) * jaccard).sum())
    assert_same_loss(Lovasz(ignore_index=ignore_index)(logits, labels), torch.stack(losses).mean(), logits)


@pytest.mark.parametrize("class_count", [3, 70])
@pytest.mark.parametrize("loss", [CrossEntropy(label_smoothing=0.1), Lovasz()])
def test_bfloat16_loss_and_its_second_derivative_match_float64(device, loss, class_count):
    logits = torch.randn(class_count, 50, device=device).bfloat16().T
    labels = torch.randint(-1, class_count, (50,), device=device)
    results = []
    for leaf in (logits.detach().requires_grad_(), logits.double().requires_grad_()):
        value = loss(leaf, labels)
        (grad,) = torch.autograd.grad(value, leaf, retain_graph=True)
        (differentiable_grad,) = torch.autograd.grad(value, leaf, create_graph=True)
        results.append([value, grad, *torch.autograd.grad(differentiable_grad.square().sum(), leaf)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_cross_entropy_accepts_an_infinitely_negative_logit_of_another_class(device):
    logits, labels = make_logits_and_labels(device)
    masked_logits = logits.index_fill(1, labels.new_tensor(4), -torch.inf)
    expected = F.cross_entropy(logits[:, :4], labels, ignore_index=-1)
    assert_same_loss(CrossEntropy()(masked_logits, labels), expected, logits)


@pytest.mark.parametrize(("smooth", "exponent"), [(1.0, 2.0), (0.1, 1.0)])
def test_dice_equals_mean_of_per_class_definition(device, smooth, exponent):
    logits, labels = make_logits_and_labels(device)
    probabilities = logits.softmax(1)[labels >= 0]
    valid_labels = labels[labels >= 0]
    scores = [
        (2 * class_probabilities[valid_labels == label].sum() + smooth)
        / (class_probabilities.pow(exponent).sum() + (valid_labels == label).sum() + smooth)
        for label, class_probabilities in enumerate(probabilities.T)
    ]
    assert_same_loss(Dice(3.0, smooth, exponent)(logits, labels), 3 - 3 * torch.stack(scores).mean(), logits)


@pytest.mark.parametrize(("gamma", "alpha"), [(2.0, 0.25), (0.0, 0.5), (0.5, 0.5)])
def test_focal_equals_modulated_binary_cross_entropy(device, gamma, alpha):
    logits, labels = make_logits_and_labels(device)
    labeled_logits = logits[labels >= 0]
    targets = F.one_hot(labels[labels >= 0], 5).float()
    entropy = F.binary_cross_entropy_with_logits(labeled_logits, targets, reduction="none")
    expected = (
        torch.where(targets > 0, alpha, 1 - alpha)
        * (targets - labeled_logits.sigmoid()).abs() ** gamma
        * entropy
    )
    assert_same_loss(Focal(1.0, gamma, alpha)(logits, labels), expected.mean(), logits)


@pytest.mark.parametrize("loss", [CrossEntropy(), Lovasz(), Dice(), Focal(gamma=0.5)])
def test_extreme_logits_give_finite_gradients(loss):
    logits, labels = make_logits_and_labels("cpu")
    assert torch.autograd.grad(loss((logits * 1e4).bfloat16(), labels), logits)[0].isfinite().all()


@pytest.mark.parametrize("loss", [CrossEntropy(label_smoothing=0.1), Lovasz(), Dice(), Focal()])
def test_loss_is_zero_without_labeled_rows(device, loss):
    logits, labels = make_logits_and_labels(device)
    value = loss(logits, torch.full_like(labels, -1))
    assert value == 0
    assert not torch.autograd.grad(value, logits)[0].any()
