"""The record of a run's splits, which resuming, `eval` and `load_run` restore from its checkpoint."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

SPLITS = ("train", "val", "test")
# Any other setting, including one that a subclass adds, may select other clouds.
_SPLIT_INDEPENDENT_KEYS = {
    *("batch_size", "eval_batch_size", "repeats", "num_workers", "max_raw_points", "cache_dir", "processes"),
    *("augment", "after_grid", "grid_size", "num_points", "features", "origin", "bounds", "color_range"),
    *("extra_fields", "crop_size", "min_crops", "root_weights"),
}


@dataclass(frozen=True)
class SplitRecord:
    """The splits in a checkpoint's `info`. Both mappings are empty if it is older than that record.

    Attributes:
        members: The cloud names of each split.
        digests: For scans, the `ScanSummary.digest` of each entry of `members`.
        changed_keys: The overridden settings under `data` that may select other clouds.
    """

    members: Mapping[str, list[str]] = field(default_factory=dict)
    digests: Mapping[str, list[str]] = field(default_factory=dict)
    changed_keys: Set[str] = frozenset()

    @classmethod
    def from_description(cls, info: Mapping[str, Any], overridden_keys: Set[str]) -> Self:
        changed_keys = {key.partition(".")[0] for key in overridden_keys} - _SPLIT_INDEPENDENT_KEYS
        return cls(info.get("splits", {}), info.get("split_digests", {}), changed_keys)

    @property
    def has_other_root(self) -> bool:
        return "root" in self.changed_keys

    def get_members(self, split: str) -> list[str] | None:
        """Returns the names that `split` keeps, or None if the current settings and files define it."""
        tolerated_keys = set() if split == "test" else {"root", "test_split"}
        return self.members.get(split) if self.changed_keys <= tolerated_keys else None

    def is_current(self, split: str) -> bool:
        """Returns whether the next checkpoint stores the same members of `split`, whichever files exist."""
        if self.has_other_root:  # Moved data is recognized by its training and validation members.
            return split == "test" and split in self.members and len(self.changed_keys) == 1
        return self.get_members(split) is not None


def format_names(names: Sequence[str]) -> str:
    """Returns the first three names, and the count of the others."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
