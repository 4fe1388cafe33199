"""Lightning's callbacks, hooks and Trainer settings in splatting."""

import csv
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger
from torch.nn.utils import get_total_norm

import pointlight
from pointlight.callbacks import Densification
from pointlight.cli import run_command
from pointlight.errors import InputError
from pointlight.runs.build import instantiate
from pointlight.runs.config import to_container
from pointlight.tasks import Splatting

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

TINY_OVERRIDES = [
    *("experiment=splat", "data=demo_scene", "data.images=9", "data.width=32", "data.views_per_batch=4"),
    *("data.val_every=4", "trainer.val_check_interval=2", "trainer.accelerator=cpu", "trainer.max_steps=18"),
    *("strategy.start=2", "strategy.stop=15000", "strategy.every=5"),
    *("task.decay_steps=30000", "task.sh_every=7", "test=false"),
]


class GradientNorm(Callback):
    """The callback of docs/extending.md."""

    def on_before_optimizer_step(self, trainer, task, optimizer):
        gradients = [parameter.grad for parameter in task.parameters() if parameter.grad is not None]
        task.log("train/gradient_norm", get_total_norm(gradients))


class BatchRecorder(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        assert outputs["loss"] > 0
        self.steps.append((batch_idx + 1, trainer.global_step))


def build_task_and_data(*overrides):
    config = pointlight.compose(*TINY_OVERRIDES, *overrides)
    data = pointlight.build_data(config)
    return pointlight.build_task(config, data), data


def fit_task(*extra_callbacks, task=None, **trainer_options):
    """Trains with a bare Trainer, for 9 steps by default, and returns the task."""
    default_task, data = build_task_and_data()
    task = task or default_task
    strategy = instantiate(to_container(pointlight.compose(*TINY_OVERRIDES).strategy))
    options = {"max_steps": 9, "val_check_interval": 1, "log_every_n_steps": 3} | trainer_options
    trainer = Trainer(
        accelerator="cpu",
        callbacks=[Densification(strategy), *extra_callbacks],
        logger=CSVLogger("."),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        check_val_every_n_epoch=None,
        **options,
    )
    trainer.fit(task, datamodule=data)
    return task


def read_logged_values(task, name):
    with Path(task.logger.log_dir, "metrics.csv").open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name]}


def test_gradient_norm_callback_sees_gradients_and_logs():
    norms = read_logged_values(fit_task(GradientNorm()), "train/gradient_norm")
    assert list(norms) == [2, 5, 8]  # `self.log` counts the earlier steps
    assert min(norms.values()) > 0


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"])
def test_gradient_hook_of_task_sees_gradients_at_every_step(hook):
    has_gradient = []

    def record_gradient(self, *arguments):
        has_gradient.append(bool(self.model.means.grad.any()))

    task, _ = build_task_and_data()
    task.__class__ = type("HookedSplatting", (Splatting,), {hook: record_gradient})
    fit_task(task=task, max_steps=3)
    assert has_gradient == [True] * 3


def test_tensor_hooks_apply_across_densification_until_removed():
    class HookRegistrar(Callback):
        def on_train_start(self, trainer, task):
            self.initial_count = task.model.count
            self.row_counts = []
            task.model.sh_rest.register_hook(torch.zeros_like)
            self.handle = task.model.means.register_post_accumulate_grad_hook(
                lambda parameter: self.row_counts.append(len(parameter.grad))
            )

        def on_view_end(self, trainer, task):
            if trainer.global_step == 7:
                self.handle.remove()

    registrar = HookRegistrar()
    task = fit_task(registrar)
    assert len(registrar.row_counts) == 7
    assert registrar.row_counts[0] == registrar.initial_count != registrar.row_counts[-1]
    assert task.model.active_degree == 1 and not task.model.sh_rest.any()


@pytest.mark.parametrize(("algorithm", "norm_type"), [("norm", 2), ("value", torch.inf)])
def test_gradient_clipping_reaches_adam(algorithm, norm_type):
    task = fit_task(max_steps=1, gradient_clip_val=1e-5, gradient_clip_algorithm=algorithm)
    # After one step, Adam's first moment is 0.1 times the gradient.
    gradients = [10 * state["exp_avg"] for state in task.trainer.optimizers[0].state.values()]
    assert float(get_total_norm(gradients, norm_type)) == pytest.approx(1e-5, rel=1e-3)
    assert task.trainer.gradient_clip_val == 1e-5


def test_batch_hooks_see_every_step_with_same_weights_and_validation_steps():
    expected = fit_task()
    recorder = BatchRecorder()
    task = fit_task(recorder, callbacks.LearningRateMonitor("step"))
    assert recorder.steps == [(step, step) for step in range(1, 10)]
    torch.testing.assert_close(task.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert list(read_logged_values(task, "val/psnr")) == [4, 8, 9]
    assert read_logged_values(task, "val/psnr") == read_logged_values(expected, "val/psnr")
    assert task.trainer.val_check_interval == 1

    initial_rate = 1.6e-4 * task.info["extent"]
    expected_rates = {step - 1: initial_rate * 0.01 ** (step / 30_000) for step in (3, 6, 9)}
    assert read_logged_values(task, "lr-Adam/means") == pytest.approx(expected_rates, rel=1e-6)


def test_learning_rate_set_by_batch_hook_takes_effect():
    class LearningRateZeroer(Callback):
        def on_train_batch_start(self, trainer, task, batch, batch_idx):
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = 0.0

    assert not fit_task(LearningRateZeroer()).model.sh_rest.any()


@pytest.fixture
def recorded_calls(monkeypatch):
    """Records the size of each batch, whether each step is fused, and the step of each validation."""
    calls = {"batch_sizes": [], "is_fused": [], "validation_steps": []}

    def wrap_method(name, key, get_value):
        method = getattr(Splatting, name)

        def record_call(self, *arguments):
            calls[key].append(get_value(self, *arguments))
            return method(self, *arguments)

        record_call.__wrapped__ = method  # Lightning inspects the signature
        monkeypatch.setattr(Splatting, name, record_call)

    wrap_method("training_step", "batch_sizes", lambda task, batch, *_: len(batch))
    wrap_method("loss", "is_fused", lambda task, view, background, training: training.optimizer is not None)
    wrap_method("on_validation_epoch_end", "validation_steps", lambda task: task.global_step)
    return calls


def test_default_callbacks_keep_both_fast_paths(recorded_calls):
    run_command("train", [*TINY_OVERRIDES, "run_dir=run", "trainer.max_time=00:01:00:00"])
    assert recorded_calls == {
        "batch_sizes": [4] * 5,
        "is_fused": [True] * 18,
        "validation_steps": [8, 16, 18],
    }


def test_model_checkpoint_saves_every_n_steps_and_resumes_exactly(recorded_calls):
    saver = (
        "+callbacks.saver={_target_:lightning.pytorch.callbacks.ModelCheckpoint,"
        "dirpath:saved,filename:'{step}',save_top_k:-1,every_n_train_steps:7}"
    )
    run_command("train", [*TINY_OVERRIDES, saver, "run_dir=full"])
    assert {path.name for path in Path("saved").iterdir()} == {"step=7.ckpt", "step=14.ckpt"}
    assert recorded_calls["validation_steps"] == [8, 16, 18]
    assert all(recorded_calls["is_fused"])
    expected = pointlight.load_task("full").state_dict()
    for name, overrides in {"with_saver": [], "without_saver": ["callbacks.saver=null"]}.items():
        recorded_calls["validation_steps"].clear()
        run_command("train", ["resume='saved/step=7.ckpt'", f"run_dir={name}", *overrides])
        torch.testing.assert_close(pointlight.load_task(name).state_dict(), expected, rtol=0, atol=0)
        assert recorded_calls["validation_steps"] == [8, 16, 18]


@pytest.mark.parametrize(
    ("extra_callbacks", "trainer_options", "message"),
    [
        ([callbacks.WeightAveraging()], {}, "WeightAveraging"),
        ([callbacks.StochasticWeightAveraging(0.1)], {}, "StochasticWeightAveraging"),
        ([callbacks.GradientAccumulationScheduler({0: 2})], {}, "GradientAccumulationScheduler"),
        ([callbacks.ModelCheckpoint(train_time_interval=timedelta(seconds=1))], {}, "train_time_interval"),
        ([], {"accumulate_grad_batches": 2}, "trainer.accumulate_grad_batches"),
        ([], {"precision": "bf16-mixed"}, "trainer.precision"),
    ],
)
def test_unsupported_setting_raises_before_first_step(extra_callbacks, trainer_options, message):
    recorder = BatchRecorder()
    with pytest.raises(InputError, match=message):
        fit_task(recorder, *extra_callbacks, **trainer_options)
    assert recorder.steps == []


def test_rates_without_parameters_are_reported_and_unknown_names_raise():
    with pytest.raises(InputError, match=r"task\.rates\.mean has no effect"):
        build_task_and_data("+task.rates.mean=1")
    task, _ = build_task_and_data("task.exposure=true")
    task.rates["mean"] = (1, 1)
    assert task.find_unused_settings() == ["rates.poses", "rates.mean"]
    with pytest.raises(InputError, match=r"task\.rates\.mean matches no parameter"):
        task.configure_optimizers()


def test_parameter_added_to_task_needs_a_rate():
    task, _ = build_task_and_data()
    task.gain = torch.nn.Parameter(torch.ones(()))
    with pytest.raises(InputError, match="no learning rate for gain"):
        task.configure_optimizers()
