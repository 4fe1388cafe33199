"""The base class of point-cloud DataModules."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from lightning import LightningDataModule

from cuda_ops.runtime.streams import run_on_side_stream
from pointlight.callbacks.lightning_internals import get_epoch_batch_count
from pointlight.data.clouds import Clouds, Subset
from pointlight.data.inputs import build_features, voxelize_batch
from pointlight.data.loader import BatchLoader, make_evaluation_batches, make_training_batches
from pointlight.data.splits import SPLITS, SplitRecord, format_names
from pointlight.data.transforms import Transform
from pointlight.data.validation import check_integer
from pointlight.errors import InputError
from pointlight.seeding import seed_default_generators, seeded_generator
from pointlight.structures import InputSpec, PointBatch

log = logging.getLogger(__name__)


class PointDataModule(LightningDataModule, ABC):
    """Batches, shards and augments clouds. A subclass defines `classes`, `spec` and `load_split`.

    Args:
        batch_size: The number of clouds per optimizer step, over all ranks and accumulated batches.
        eval_batch_size: The number of clouds in one rank's validation or test batch. Defaults to the number
            in one rank's training batch.
        val_fraction: The fraction of the training clouds to hold out as the validation split.
        repeats: The number of times that each training cloud occurs in an epoch.
        num_workers: The number of threads that prefetch batches.
        augment: Named transforms of training batches, applied in order. An entry of None is skipped.
        after_grid: Like `augment`, but applied after grid sampling.
    """

    classes: list[str]
    spec: InputSpec
    has_val_split = False
    _split_record: SplitRecord | None = None  # None in a new run.

    def __init__(
        self,
        *,
        batch_size: int = 32,
        eval_batch_size: int | None = None,
        val_fraction: float = 0.0,
        repeats: int = 1,
        num_workers: int = 2,
        augment: Mapping[str, Transform | None] | None = None,
        after_grid: Mapping[str, Transform | None] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_integer("data.batch_size", batch_size, minimum=1)
        if eval_batch_size is not None:
            check_integer("data.eval_batch_size", eval_batch_size, minimum=1)
        check_integer("data.repeats", repeats, minimum=1)
        check_integer("data.num_workers", num_workers, minimum=0)
        if not 0 <= val_fraction < 1:
            raise InputError(f"data.val_fraction must be at least 0 and below 1, not {val_fraction}")
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.val_fraction = val_fraction
        self.repeats = repeats
        self.num_workers = num_workers
        self.seed = seed
        self.augment = _collect_transforms("data.augment", augment)
        self.after_grid = _collect_transforms("data.after_grid", after_grid)

    @abstractmethod
    def load_split(self, split: str) -> Clouds:
        """Returns the clouds of `train`, `test` or, if `has_val_split`, `val`."""

    def describe(self) -> dict[str, Any]:
        """Returns the `info` argument of a task: the classes, the input specification and the splits."""
        return {"classes": list(self.classes), "input": asdict(self.spec), **self._describe_splits()}

    def _describe_splits(self) -> dict[str, Any]:
        record = self._split_record or SplitRecord()
        members = {}
        for split in SPLITS:
            clouds = getattr(self, f"{split}_set")
            names = [] if clouds is None else clouds.names
            members[split] = list(record.members[split] if record.is_current(split) else names)
        return {"splits": members}

    def restore_description(self, info: Mapping[str, Any], overridden_keys: Set[str]) -> None:
        """Keeps the split members in a checkpoint's `info`, unless `overridden_keys` redefine them."""
        self._split_record = SplitRecord.from_description(info, overridden_keys)

    def __repr__(self) -> str:
        """Shows settings only, so that printing a DataModule neither downloads nor converts data."""
        steps = [*map(repr, self.augment), "grid sampling", *map(repr, self.after_grid)]
        return "\n  ".join([f"{type(self).__name__} in batches of {self.batch_size}:", *steps])

    __str__ = __repr__

    @cached_property
    def _train_and_holdout_sets(self) -> tuple[Clouds, Clouds | None]:
        clouds = self.load_split("train")
        if not self.val_fraction:
            return self._restore_members("train", clouds), None
        holdout_count = max(round(len(clouds) * self.val_fraction), 1)
        if holdout_count >= len(clouds):
            raise InputError(
                f"data.val_fraction={self.val_fraction} leaves none of {len(clouds)} clouds for training"
            )
        # The split is independent of `seed`, so that the trials of a sweep are scored on the same clouds.
        order = torch.randperm(len(clouds), generator=seeded_generator("validation")).tolist()
        train_set = Subset(clouds, sorted(order[holdout_count:]))
        evaluation_clouds = self._to_evaluation_clouds(clouds)
        holdout_set = Subset(evaluation_clouds, sorted(order[:holdout_count]))
        return (
            self._restore_members("train", train_set, clouds),
            self._restore_members("val", holdout_set, evaluation_clouds),
        )

    def _restore_members(self, split: str, current: Clouds, candidates: Clouds | None = None) -> Clouds:
        """Returns the run's members of `split` among `candidates`, or `current` if it keeps none."""
        record = self._split_record or SplitRecord()
        names = record.get_members(split)
        if names is None or names == current.names:
            return current
        members = self._find_members(split, names, candidates or current)
        if missing_names := sorted(set(names) - set(members.names)):
            if record.has_other_root:
                return current
            message = f"The data no longer contains {format_names(missing_names)} of the run's {split} split"
            if not members.names:
                raise InputError(f"{message}, which is now empty. Restore the files, or set data.root")
            log.warning(f"{message}: using the other {len(members):,} clouds")
        if not missing_names or len(current) > len(members):
            log.info(f"The {split} split keeps the run's members; clouds that were added later are not used")
        return members

    def _find_members(self, split: str, names: list[str], candidates: Clouds) -> Clouds:
        """Returns the clouds with the stored `names` of `split` that still exist, in that order."""
        indices = {name: index for index, name in enumerate(candidates.names)}
        return Subset(candidates, [indices[name] for name in names if name in indices])

    def _find_trained_indices(self, split: str, clouds: Clouds) -> set[int]:
        """Returns the indices into `clouds`, of the split `val` or `test`, that the run trains on."""
        record = self._split_record
        if record is None or not (split == "val" and self.val_fraction) or not record.changed_keys:
            return set()
        trained_names = set(record.members.get("train", ()))
        return {index for index, name in enumerate(clouds.names) if name in trained_names}

    def _exclude_trained_clouds(self, split: str, clouds: Clouds) -> Clouds | None:
        """Returns the clouds that the run does not train on, or None if there are none."""
        trained_indices = self._find_trained_indices(split, clouds)
        if not trained_indices:
            return clouds
        if len(trained_indices) == len(clouds):
            return None
        names = format_names([clouds.names[index] for index in sorted(trained_indices)])
        log.warning(f"The {split} split excludes {names}: the training split has the same points")
        return Subset(clouds, [index for index in range(len(clouds)) if index not in trained_indices])

    def _to_evaluation_clouds(self, train_clouds: Clouds) -> Clouds:
        """Returns the same clouds, preprocessed as a validation or test split is."""
        return train_clouds

    @property
    def train_set(self) -> Clouds:
        return self._train_and_holdout_sets[0]

    @cached_property
    def val_set(self) -> Clouds | None:
        """The validation clouds, none of which is trained on."""
        if self._split_record is not None and self._split_record.get_members("val") == []:
            return None
        clouds = self._train_and_holdout_sets[1] if self.val_fraction else None
        if clouds is None and self.has_val_split:
            clouds = self._restore_members("val", self.load_split("val"))
        if clouds is not None and (clouds := self._exclude_trained_clouds("val", clouds)) is None:
            self._report_trained_val_split()
        return clouds

    def _report_trained_val_split(self) -> None:
        log.info("There is no validation: the training split contains every validation cloud")

    @cached_property
    def _test_set_and_prefix(self) -> tuple[Clouds, str]:
        clouds = self._restore_members("test", self.load_split("test"))
        if (unseen_clouds := self._exclude_trained_clouds("test", clouds)) is not None:
            return unseen_clouds, "test"
        log.info("The training split contains every test cloud, so the test's metrics are named train/...")
        return clouds, "train"

    @cached_property
    def test_set(self) -> Clouds:
        """The test clouds. Either none of them is trained on, or all are; see `test_prefix`."""
        return self._test_set_and_prefix[0]

    @property
    def test_prefix(self) -> str:
        """The prefix of the test's metrics: `train` if `test_set` is trained on, and otherwise `test`."""
        return self._test_set_and_prefix[1]

    def get_dataset_names(self, split: str) -> list[str] | None:
        """Returns the data set of each cloud of `split`, or None unless several data sets are combined."""
        return None

    def training_input(self, batch: PointBatch) -> PointBatch:
        """Augments a raw batch on its device, and sets `grid` and `feat`."""
        for transform in self.augment:
            batch = transform(batch)
        batch = self._voxelize_training_batch(batch)
        for transform in self.after_grid:
            batch = transform(batch)
        return build_features(batch, self.spec)

    def _voxelize_training_batch(self, batch: PointBatch) -> PointBatch:
        return voxelize_batch(batch, self.spec.grid_size, random=True)[0]

    def transfer_batch_to_device(
        self, batch: PointBatch, device: torch.device, dataloader_idx: int
    ) -> PointBatch:
        return run_on_side_stream(lambda: batch.to(device, non_blocking=device.type == "cuda"), device, batch)

    def on_after_batch_transfer(self, batch: PointBatch, dataloader_idx: int) -> PointBatch:
        if self.trainer is None or not self.trainer.training:
            return batch
        device = batch.coord.device
        epoch, batch_index = self._get_progress()
        seed_default_generators(
            self.seed, "augment", epoch, batch_index, self.trainer.global_rank, device=device
        )
        try:
            return run_on_side_stream(lambda: self.training_input(batch), device, batch)
        except InputError as error:
            indices = [] if batch.index is None else batch.index.tolist()
            names = ", ".join(self.train_set.names[index] for index in indices)
            raise InputError(f"{error}. The batch contains {names}") from error

    def _get_progress(self) -> tuple[int, int]:
        """Returns the epoch, and the number of its batches that this rank has trained on."""
        if self.trainer is None:
            return 0, 0
        return self.trainer.current_epoch, get_epoch_batch_count(self.trainer)

    def _get_sharding(self) -> tuple[int, int, int]:
        """Returns the global rank, the world size, and the number of forward passes per optimizer step."""
        if self.trainer is None:
            return 0, 1, 1
        world_size = self.trainer.world_size
        return self.trainer.global_rank, world_size, world_size * self.trainer.accumulate_grad_batches

    def _make_loader(
        self, clouds: Clouds, get_batch_indices: Callable[[], list[list[int]]], batch_count: int
    ) -> BatchLoader:
        pin_memory = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return BatchLoader(clouds, get_batch_indices, batch_count, self.num_workers, pin_memory)

    def _get_training_samples(self) -> Clouds:
        """Returns what the indices of `_make_epoch_batches` refer to."""
        return self.train_set

    def _make_epoch_batches(self, epoch: int, shard_count: int) -> list[list[int]]:
        return make_training_batches(
            len(self._get_training_samples()),
            self.batch_size,
            seed=self.seed,
            epoch=epoch,
            repeats=self.repeats,
            shard_count=shard_count,
        )

    def train_dataloader(self) -> BatchLoader:
        rank, world_size, shard_count = self._get_sharding()
        if self.batch_size % shard_count:
            raise InputError(
                f"data.batch_size={self.batch_size} is the total over all devices and accumulated batches, "
                f"so it must be a multiple of {shard_count}"
            )

        def make_rank_batches(epoch: int) -> list[list[int]]:
            return self._make_epoch_batches(epoch, shard_count)[rank::world_size]

        def get_remaining_batches() -> list[list[int]]:
            epoch, completed_count = self._get_progress()
            return make_rank_batches(epoch)[completed_count:]

        return self._make_loader(
            self._get_training_samples(), get_remaining_batches, len(make_rank_batches(0))
        )

    def _make_evaluation_loader(self, clouds: Clouds) -> BatchLoader:
        rank, world_size, shard_count = self._get_sharding()
        batch_size = self.eval_batch_size or max(self.batch_size // shard_count, 1)
        batches = make_evaluation_batches(len(clouds), batch_size, rank, world_size)
        return self._make_loader(clouds, batches.copy, len(batches))

    @property
    def val_dataloader(self) -> Callable[[], BatchLoader] | None:  # type: ignore[override]
        """The hook, or None without a validation split: Lightning then skips validation without a warning."""
        return self._make_val_loader if self.val_set is not None else None

    def _make_val_loader(self) -> BatchLoader:
        assert self.val_set is not None
        return self._make_evaluation_loader(self.val_set)

    def test_dataloader(self) -> BatchLoader:
        return self._make_evaluation_loader(self.test_set)


def _collect_transforms(key: str, transforms: Mapping[str, Transform | None] | None) -> list[Transform]:
    """Returns the enabled entries of the setting `key`, in order."""
    if not transforms:
        return []
    if not isinstance(transforms, Mapping):
        raise InputError(f"{key} must map names to transforms, not {transforms!r}")
    for name, transform in transforms.items():
        if transform and not callable(transform):
            raise InputError(f"{key}.{name} must be null or a transform with a _target_, not {transform!r}")
    return [transform for transform in transforms.values() if transform]
