"""Starts and connects the ranks of a run, before the Trainer exists, so that they can share a directory."""

import datetime
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule, Trainer

from pointlight.callbacks.lightning_internals import get_launched_processes
from pointlight.errors import InputError
from pointlight.runs.build import locate_target
from pointlight.runs.config import PlainConfig
from pointlight.runs.launch import is_command_line_run
from pointlight.runs.trainer import build_hardware_trainer

_LAUNCHED_VARIABLE = "POINTLIGHT_LAUNCHED_RANK"


@dataclass
class Ranks:
    """This process among those of the run.

    Attributes:
        long_timeout_group: a gloo group for waits that last as long as a data conversion; None on one device.
        single_device: the device of a run that has only one.
    """

    rank: int = 0
    local_rank: int = 0
    long_timeout_group: Any = None
    single_device: torch.device | None = None

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0, and returns its result on every rank."""
        result: list[Any] = [function() if self.rank == 0 else None]
        if self.long_timeout_group is not None:
            dist.broadcast_object_list(result, 0, self.long_timeout_group)
        return result[0]

    def prepare_data(self, data: LightningDataModule) -> None:
        """Prepares the data on rank 0, and then on one rank of each other node, which may not see it."""
        self.run_on_rank_zero(data.prepare_data)
        if self.long_timeout_group is not None:
            if self.rank != 0 and self.local_rank == 0 and data.prepare_data_per_node:
                data.prepare_data()
            dist.barrier(self.long_timeout_group)


@contextmanager
def init_distributed(config: PlainConfig) -> Iterator[Ranks]:
    """Starts the ranks that the resolved `config` asks for with Lightning's launcher, and connects them."""
    trainer = build_hardware_trainer(config["trainer"])
    rank_count = trainer.num_devices * trainer.num_nodes
    if rank_count == 1:
        yield Ranks(single_device=trainer.strategy.root_device)
        return
    _check_supported(config, trainer, rank_count)
    strategy: Any = trainer.strategy
    with ExitStack() as stack:
        if not strategy.cluster_environment.creates_processes_externally:
            stack.enter_context(_launch_local_ranks(trainer))
        strategy.setup_environment()
        group: Any = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))
        try:
            yield Ranks(strategy.global_rank, strategy.local_rank, group)
        except SystemExit:  # All ranks exit at the same step. After an error, closing NCCL could hang.
            dist.destroy_process_group()
            if strategy.local_rank != 0 and _LAUNCHED_VARIABLE in os.environ:
                raise SystemExit(0) from None  # For any other status, the launcher would kill rank 0.
            raise
        except Exception:
            if strategy.root_device.type == "cpu":
                dist.destroy_process_group()
            raise
        dist.barrier(group)
        dist.destroy_process_group()


def _check_supported(config: PlainConfig, trainer: Trainer, rank_count: int) -> None:
    task_class = locate_target(config["task"])
    if getattr(task_class, "single_device", False):
        raise InputError(
            f"{task_class.__name__} runs on one device, not {rank_count}: set trainer.devices=1, "
            "and give the other devices runs of their own"
        )
    strategy_name = str(config["trainer"].get("strategy"))
    if any(word in strategy_name for word in ("spawn", "fork", "notebook")):
        raise InputError(f"trainer.strategy={strategy_name} is not supported: use ddp")
    cluster = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
    try:
        cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
    except ValueError as error:
        raise InputError(f"trainer.devices, trainer.num_nodes: {error}") from error
    if cluster.creates_processes_externally:
        if cluster.world_size() != rank_count:
            raise InputError(
                f"trainer.devices and trainer.num_nodes make {rank_count} ranks, "
                f"but the job has {cluster.world_size()} tasks"
            )
    elif not is_command_line_run():
        raise InputError("trainer.devices: a run on several devices starts from the command line")
    elif trainer.num_nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise InputError("trainer.num_nodes: set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node")


@contextmanager
def _launch_local_ranks(trainer: Trainer) -> Iterator[None]:
    """Repeats the command line for this node's other ranks, and leaves none of them running."""
    previous_environment = dict(os.environ)
    launcher: Any = trainer.strategy.launcher
    os.environ[_LAUNCHED_VARIABLE] = "1"
    try:
        launcher.launch(lambda: None, trainer=trainer)
        yield
        for process in get_launched_processes(trainer):
            process.wait()
    finally:
        processes = list(get_launched_processes(trainer))
        get_launched_processes(trainer).clear()  # Otherwise the launcher's monitor kills this process too.
        for process in processes:
            process.kill()
            process.wait()
        os.environ.clear()
        os.environ.update(previous_environment)
