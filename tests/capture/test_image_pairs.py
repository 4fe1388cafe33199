import torch

from pointlight.capture.image_pairs import select_image_pairs


def test_images_are_paired_by_similarity_and_adjacency():
    # Each image sees 300 landmarks of a ring, and shares two thirds of them with its neighbor on the ring.
    landmarks = torch.randn(3000, 32)
    positions = torch.randperm(30).tolist()
    descriptors = [
        landmarks.roll(100 * position, 0)[:300] + 0.1 * torch.randn(300, 32) for position in positions
    ]
    pairs = select_image_pairs(descriptors.__getitem__, 30, similar_count=2, adjacent_count=0)
    assert len(pairs) == 30
    assert {(positions[i] - positions[j]) % 30 for i, j in pairs} == {1, 29}
    descriptors[1] = descriptors[1][:0]
    pairs = select_image_pairs(descriptors.__getitem__, 30, similar_count=1, adjacent_count=1)
    assert {(0, 1), (1, 2)} <= set(pairs)
    assert len(select_image_pairs(descriptors.__getitem__, 5)) == 10
