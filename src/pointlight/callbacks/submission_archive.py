"""A submission that all ranks add files to during a test."""

import shutil
import uuid
from pathlib import Path

from lightning.pytorch import Trainer

from pointlight.io import submissions


class SubmissionArchive:
    """Packs the files in `directory` into the zip file `name` in the run directory.

    Every rank must construct it and call `pack`.
    """

    def __init__(self, trainer: Trainer, name: str) -> None:
        self.trainer = trainer
        self.file = Path(trainer.default_root_dir) / name
        # A unique name keeps the files of an earlier test out of this archive.
        self.directory = self.file.with_name(
            trainer.strategy.broadcast(f".submission-{uuid.uuid4().hex[:8]}")
        )

    def pack(self, benchmark: str | None = None, split: str = "test") -> Path | None:
        """Returns the zip file on rank 0. Returns None on other ranks, and if no file was added."""
        self.trainer.strategy.barrier()
        if not (self.trainer.is_global_zero and self.directory.exists()):
            return None
        submissions.pack_submission(self.directory, benchmark, split).replace(self.file)
        self.discard()
        return self.file

    def discard(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
