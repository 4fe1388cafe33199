"""Assigns a scene's frames to `train`, `val` and `test`."""

import logging
from collections.abc import Mapping, Sequence

from pointlight.errors import InputError
from pointlight.io.scenes.path_resolver import format_names
from pointlight.structures import Frame

log = logging.getLogger(__name__)

DEFAULT_TEST_EVERY = 8

Splits = dict[str, list[Frame]]
SplitMembers = Mapping[str, Sequence[str]]
"""The `Frame.path` of each split's frames."""


def split_frames(
    frames: list[Frame],
    test_every: int,
    val_every: int,
    use_listed_test_images: bool | None,
    run_members: SplitMembers,
) -> Splits:
    """Applies the settings of `SceneDataModule`.

    Args:
        run_members: the splits of the run that is evaluated, if any. Its training frames are never held
            out, and its validation frames are never test frames.
    """
    trained_paths = set(run_members.get("train", ()))
    used_paths = trained_paths.union(run_members.get("val", ()))
    candidates = _select_test_frames(frames, test_every, use_listed_test_images)
    test_frames = [frame for frame in candidates if frame.path not in used_paths]
    if candidates and not test_frames:
        raise InputError(f"data.test_every={test_every} selects only images that the run was trained on")
    if used_count := len(candidates) - len(test_frames):
        log.info(f"Excluded {used_count} images from the test split, because the run was trained on them")
    remaining_frames = _exclude_frames(frames, test_frames)
    candidates = remaining_frames[val_every // 2 :: val_every] if val_every else []
    val_frames = [frame for frame in candidates if frame.path not in trained_paths]
    train_frames = _exclude_frames(remaining_frames, val_frames)
    if not train_frames:
        raise InputError(
            f"all {len(frames)} images are held out; data.test_every=0 data.val_every=0 trains on all"
        )
    if val_every and not val_frames:
        reason = "only images that the run was trained on"
        if not candidates:
            reason = f"none of the {len(train_frames)} training images"
        raise InputError(f"data.val_every={val_every} selects {reason}")
    return {"train": train_frames, "val": val_frames, "test": test_frames}


def restore_splits(frames: list[Frame], run_members: SplitMembers) -> Splits:
    """Returns the frames of a run's splits. A frame that was added after the run is in none of them."""
    frames_by_path = {frame.path: frame for frame in frames}
    splits = {}
    for split, paths in run_members.items():
        if missing_paths := [path for path in paths if path not in frames_by_path]:
            log.warning(
                f"The scene lacks {len(missing_paths)} of the run's {len(paths)} {split} images: "
                f"{format_names(missing_paths)}"
            )
        splits[split] = [frames_by_path.pop(path) for path in paths if path in frames_by_path]
    if frames_by_path:
        log.info(
            f"Skipped the images that are in none of the run's splits: {format_names([*frames_by_path])}"
        )
    return splits


def _select_test_frames(frames: list[Frame], test_every: int, use_listed: bool | None) -> list[Frame]:
    if not test_every:
        return []
    listed_frames = [frame for frame in frames if frame.is_test and use_listed is not False]
    if listed_frames and use_listed is None and test_every != DEFAULT_TEST_EVERY:
        raise InputError(
            f"data.test_every={test_every} cannot be applied, because the scene lists its test "
            "images. data.use_listed_test_images=false ignores that list"
        )
    return listed_frames or frames[::test_every]


def _exclude_frames(frames: list[Frame], excluded_frames: list[Frame]) -> list[Frame]:
    excluded = set(excluded_frames)
    return [frame for frame in frames if frame not in excluded]
