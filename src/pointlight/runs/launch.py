"""The decorators of src/train.py and src/eval.py, which turn a command line into a config."""

import argparse
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pointlight.errors import InputError
from pointlight.runs import slurm, sweep
from pointlight.runs.config import (
    CONFIG_DIRECTORY,
    add_group_choices,
    add_working_directory_to_path,
    get_override_value,
    is_sweep,
    normalize_overrides,
    translate_config_errors,
)
from pointlight.runs.process import command_context, override_argv

type Main = Callable[[DictConfig], None]

_IS_COMMAND_LINE_RUN = ContextVar("is_command_line_run", default=False)


def train_main(main: Main) -> Callable[..., None]:
    """Like `hydra.main` on conf/train.yaml, with `resume=`, sweep trials and one-line errors.

    The decorated function reads `sys.argv`, or runs the config that it is given.
    """
    return _decorate(main, _launch_training)


def eval_main(main: Main) -> Callable[..., None]:
    """Like `train_main`, for conf/eval.yaml and the config of the checkpoint that `ckpt_path=` names."""
    return _decorate(main, _launch_evaluation)


def is_command_line_run() -> bool:
    """Returns whether repeating this process's command line would start the same run."""
    return _IS_COMMAND_LINE_RUN.get()


def _decorate(main: Main, launch: Callable[[Main, list[str]], None]) -> Callable[..., None]:
    @functools.wraps(main)
    def decorated_main(config: DictConfig | None = None) -> None:
        if config is not None:
            main(config)
            return
        token = _IS_COMMAND_LINE_RUN.set(True)
        try:
            with command_context():
                launch(main, sys.argv[1:])
        finally:
            _IS_COMMAND_LINE_RUN.reset(token)

    return decorated_main


def _launch_training(main: Main, arguments: list[str]) -> None:
    if not is_sweep(arguments) and (directory := slurm.find_requeued_run(arguments)):
        arguments = [f"resume={directory}"]
    source = get_override_value("resume", arguments)
    if source is None and not any(get_override_value(group, arguments) for group in ("experiment", "task")):
        source = get_override_value("ckpt_path", arguments)
    if source is not None:
        if is_sweep(arguments):
            raise InputError("to continue a sweep, repeat its command with run_dir=ITS_DIRECTORY")
        from pointlight.runs.resume import compose_resumed_config  # imports torch

        with override_argv([sys.argv[0], *arguments]):
            main(compose_resumed_config(Path(source).expanduser(), arguments))
    elif is_sweep(arguments):
        script = os.path.abspath(inspect.getfile(main))  # noqa: PTH100 (a symbolic link stays unresolved)
        with sweep.report_sweep_on_exit(script), _prepare_hydra(arguments):
            _call_hydra(lambda config: sweep.run_trial(config, script))
    else:
        _run_single_job(main, arguments)


def _launch_evaluation(main: Main, arguments: list[str]) -> None:
    if not {"-h", "--help"}.isdisjoint(arguments):
        print(main.__globals__["__doc__"])
        return
    if (path := get_override_value("ckpt_path", arguments)) is None:
        raise InputError("name the checkpoint to test with ckpt_path=FILE")
    from pointlight.runs.evaluation import compose_evaluation_config  # imports Lightning

    main(compose_evaluation_config(path, arguments))


def _run_single_job(main: Main, arguments: Sequence[str]) -> None:
    errors: list[Exception] = []
    with ExitStack() as hydra_settings:
        hydra_settings.enter_context(_prepare_hydra(arguments))

        def run_job(config: DictConfig) -> None:
            hydra_settings.close()  # The other ranks must inherit the user's own arguments and environment.
            try:
                if HydraConfig.get().mode == RunMode.MULTIRUN:
                    raise InputError("start a sweep with -m")
                main(add_group_choices(config, HydraConfig.get()))
            except Exception as error:  # Hydra would print the whole command line above it.
                errors.append(error)

        _call_hydra(run_job)
    if errors:
        raise errors[0]


def _call_hydra(job: Callable[[DictConfig], Any]) -> None:
    with translate_config_errors():
        hydra.main(str(CONFIG_DIRECTORY), "train", version_base="1.3")(job)()


@contextmanager
def _prepare_hydra(arguments: Sequence[str]) -> Iterator[None]:
    """Sets the process-wide state that `hydra.main` reads."""
    _check_argument_syntax(arguments)
    add_working_directory_to_path()
    with ExitStack() as stack:
        stack.enter_context(override_argv([sys.argv[0], *normalize_overrides(arguments)]))
        if (
            os.environ.get("HYDRA_FULL_ERROR") != "1"
        ):  # With it, Hydra raises instead of printing and exiting.
            os.environ["HYDRA_FULL_ERROR"] = "1"
            stack.callback(os.environ.pop, "HYDRA_FULL_ERROR", None)
        # From Python 3.14 on, this check rejects the lazy help text of one of Hydra 1.3's own options.
        if check_help := getattr(argparse.ArgumentParser, "_check_help", None):
            argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
            stack.callback(setattr, argparse.ArgumentParser, "_check_help", check_help)
        yield


def _check_argument_syntax(arguments: Sequence[str]) -> None:
    for option, value in itertools.pairwise([*arguments, "NAME"]):
        if option.startswith("--ex"):  # Hydra would expand it to --experimental-rerun, which loads a pickle.
            name = option.partition("=")[2] or value
            raise InputError(f"settings are given as key=value, without dashes: experiment={name}")
    if len(arguments) == 1 and re.fullmatch(r"\w+", arguments[0]):
        raise InputError(f"settings are given as key=value: experiment={arguments[0]}")
