"""Selects sharp, well-spaced frames of a video."""

from pathlib import Path

import numpy as np

from pointlight.io.video import extract_frames, read_gray_frames

_ANALYSIS_SIDE = 512
_THUMBNAIL_SIDE = 32
_FRAMES_PER_IMAGE = 10
_DEFAULT_COUNT_RANGE = (30, 300)


def write_selected_frames(video_path: Path, image_directory: Path, count: int | None) -> None:
    """Writes up to `count` JPEG files. `count` defaults to a tenth of the frames, from 30 to 300."""
    sharpness = []
    thumbnails = []
    block_size = _ANALYSIS_SIDE // _THUMBNAIL_SIDE
    for frame in read_gray_frames(video_path, _ANALYSIS_SIDE):
        pixels = frame.astype(np.float32)
        laplacian = np.diff(pixels, 2, 0)[:, 1:-1] + np.diff(pixels, 2, 1)[1:-1]
        sharpness.append(laplacian.var())
        thumbnails.append(pixels.reshape(_THUMBNAIL_SIDE, block_size, -1, block_size).mean((1, 3)))
    motion = np.abs(np.diff(thumbnails, axis=0, prepend=thumbnails[:1])).mean((1, 2))
    count = count or int(np.clip(len(motion) // _FRAMES_PER_IMAGE, *_DEFAULT_COUNT_RANGE))
    indices = select_frames(np.array(sharpness), motion, count)
    print(f"Selected {len(indices)} of {len(motion):,} frames")
    extract_frames(video_path, indices, image_directory)


def select_frames(sharpness: np.ndarray, motion: np.ndarray, count: int) -> list[int]:
    """Returns the index of the sharpest frame in each of `count` intervals of equal cumulative motion.

    An interval without a frame is skipped.

    Args:
        sharpness, motion: (N,) for each frame; `motion` is the difference from the previous frame.
    """
    if len(motion) <= count:
        return list(range(len(motion)))
    # The limit keeps a cut or an exposure change from taking many intervals.
    distances = np.cumsum(np.minimum(motion, np.quantile(motion, 0.95)) + 1e-6)
    intervals = np.minimum(distances / distances[-1] * count, count - 1).astype(int)
    groups = np.split(np.arange(len(motion)), np.flatnonzero(np.diff(intervals)) + 1)
    return [int(group[sharpness[group].argmax()]) for group in groups]
