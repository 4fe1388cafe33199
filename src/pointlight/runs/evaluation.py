"""The config and the bookkeeping of src/eval.py."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from omegaconf import DictConfig

from pointlight.io.checkpoint import find_scored_checkpoint, read_checkpoint
from pointlight.runs.config import (
    PlainConfig,
    apply_overrides,
    compose,
    find_changed_keys,
    get_referenced_sections,
    keep_references,
    to_stored_config,
)
from pointlight.runs.loading import restore_overridden_task
from pointlight.runs.released import resolve_released_model
from pointlight.runs.session import Session
from pointlight.runs.settings import RUNNER_KEYS, check_evaluation_settings
from pointlight.runs.trust import check_trusted, resolve_untrusted


class EvaluationSession(Session):
    """The test of the checkpoint at `config.ckpt_path`."""

    log_name = "eval.log"
    directory_prefix = "eval_"
    checkpoint: dict[str, Any]

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        config.ckpt_path = str(find_scored_checkpoint(resolve_released_model(config.ckpt_path)))
        self.checkpoint = read_checkpoint(config.ckpt_path, mmap=True)

    def build_task(self, data: LightningDataModule) -> LightningModule:
        """Returns the checkpoint's task, and refuses the overrides that it could not apply."""
        base_config = _make_base_config(self.checkpoint)
        config = to_stored_config(self.config)
        check_evaluation_settings(find_changed_keys(base_config, config))
        self.info = self.checkpoint["pointlight"]["info"]
        return restore_overridden_task(self.checkpoint, base_config, config, lambda: data)


def compose_evaluation_config(path: str, overrides: Sequence[str]) -> DictConfig:
    """Returns conf/eval.yaml with the data and task of the checkpoint at `path`, and with `overrides`."""
    checkpoint = read_checkpoint(find_scored_checkpoint(resolve_released_model(path)), mmap=True)
    return apply_overrides(_make_base_config(checkpoint), overrides)


def _make_base_config(checkpoint: dict[str, Any]) -> PlainConfig:
    stored_config = checkpoint["pointlight"]["config"]
    resolved_config = resolve_untrusted(stored_config)
    stored_config = keep_references(stored_config, resolved_config, dropped_sections=RUNNER_KEYS)
    inherited: PlainConfig = {}
    sections = {"name", "seed", "groups", "data", "task"}
    while sections := (sections & stored_config.keys()) - inherited.keys():
        inherited |= {key: stored_config[key] for key in sorted(sections)}
        sections = get_referenced_sections(inherited)
    defaults = to_stored_config(compose([], "eval"))
    defaults["trainer"]["precision"] = resolved_config["trainer"].get("precision", "auto")
    check_trusted([defaults["trainer"], *(resolved_config[key] for key in inherited)])
    return defaults | inherited
