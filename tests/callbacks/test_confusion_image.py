import numpy as np

from pointlight.callbacks.confusion import draw_confusion


def test_image_of_1000_classes_is_small_and_shows_every_class(memory_limit):
    image = draw_confusion(np.eye(1000, dtype=np.int64), [f"class {index}" for index in range(1000)])
    assert max(image.shape) < 1600
    is_dark_blue = (image == (8, 48, 107)).all(2)
    assert is_dark_blue.any(1).sum() >= 1000
