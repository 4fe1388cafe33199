"""torch's optimizers and schedulers, selected through the config."""

import copy
import math
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, Trainer

import pointlight
from pointlight.cli import run_command
from pointlight.errors import InputError
from pointlight.io.checkpoint import read_checkpoint
from pointlight.models.muon import BatchedMuon, RMSMatchedMuon
from pointlight.models.optimization import build_optimizer

pytestmark = pytest.mark.usefixtures("temporary_working_directory")

SCHEDULERS = "torch.optim.lr_scheduler"
MUON = "task.optimizer._target_=torch.optim.Muon"
LEARNING_RATE = 0.01
# Three epochs of two steps each.
TINY_OVERRIDES = [
    *("experiment=shapes_ptv3", "data.train_size=10", "data.test_size=2", "data.batch_size=4"),
    *("data.val_fraction=0.2", "data.num_points=32", "model.enc_depths=[1]", "model.enc_channels=[16]"),
    *("trainer.max_epochs=3", "trainer.accelerator=cpu", f"task.optimizer.lr={LEARNING_RATE}"),
    *("task.lr_scales.block=0.5", "callbacks.checkpoints.monitor=val/accuracy", "test=false"),
]
# No accuracy improves on the first one by 2, so each later validation reduces the learning rate.
PLATEAU = (
    "task/schedule=plateau task.schedule.patience=0 "
    "+task.schedule.threshold=2 +task.schedule.threshold_mode=abs"
)


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        self.learning_rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])


def build_task_and_data(*overrides):
    config = pointlight.compose(*TINY_OVERRIDES, *overrides)
    data = pointlight.build_data(config)
    return pointlight.build_task(config, data), data


def record_learning_rates(*overrides, **trainer_options):
    """Returns the (steps, groups) learning rates of a run, relative to `task.optimizer.lr`."""
    task, data = build_task_and_data(*overrides)
    recorder = LearningRateRecorder()
    trainer = Trainer(
        accelerator="cpu",
        callbacks=[recorder],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **(trainer_options or {"max_epochs": 3}),
    )
    trainer.fit(task, datamodule=data)
    return torch.tensor(recorder.learning_rates, dtype=torch.float64) / LEARNING_RATE


def test_lightning_reads_no_scalar_between_logging_steps(monkeypatch):
    task, data = build_task_and_data("data.repeats=4")
    steps = set()
    read_scalar = torch.Tensor.item

    def record_read(tensor):
        if sys._getframe(1).f_globals["__name__"].startswith("lightning."):
            steps.add(trainer.global_step)
        return read_scalar(tensor)

    monkeypatch.setattr(torch.Tensor, "item", record_read)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=6, log_every_n_steps=3, limit_val_batches=0, **options)
    trainer.fit(task, datamodule=data)
    assert steps <= {3, 6}
    assert trainer.progress_bar_metrics["train/loss"] == pytest.approx(
        float(trainer.callback_metrics["train/loss"])
    )


def compute_cosine(length):
    return [(1 + math.cos(math.pi * step / length)) / 2 for step in range(length)]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("task/schedule=cosine", compute_cosine(6)),
        ("task/schedule=cosine task.schedule.T_max=12", compute_cosine(12)[:6]),
        ("task/schedule=cosine task.schedule_interval=epoch", [1, 1, 0.75, 0.75, 0.25, 0.25]),
        ("task/schedule=step task.schedule.step_size=2", [1, 1, 1, 1, 0.1, 0.1]),
        ("task/schedule=warmup_cosine task.schedule.milestones=[2]", [0.01, 0.505, *compute_cosine(4)]),
        (
            "task/schedule=torch_one_cycle task.schedule.pct_start=0.5",
            [0.04, 0.52, 1, 0.750001, 0.250003, 0.000004],
        ),
        (
            f"task/schedule=custom task.schedule._target_={SCHEDULERS}.ChainedScheduler "
            f"+task.schedule.schedulers=[{{_target_:{SCHEDULERS}.ExponentialLR,_partial_:true,gamma:0.5}},"
            f"{{_target_:{SCHEDULERS}.StepLR,_partial_:true,step_size:3}}]",
            [1, 0.5, 0.25, 0.0125, 0.00625, 0.003125],
        ),
        (PLATEAU, [1, 1, 1, 1, 0.1, 0.1]),
        (f"{PLATEAU} task.schedule_monitor=train/loss task.schedule.mode=min", [1, 1, 1, 1, 0.1, 0.1]),
        (
            f"{MUON} task/schedule=torch_one_cycle task.schedule.pct_start=0.5",
            [0.04, 0.52, 1, 0.750001, 0.250003, 0.000004],
        ),
        (
            "task.optimizer._target_=torch.optim.RMSprop task/schedule=multi_step",
            [1, 1, 0.1, 0.1, 0.01, 0.001],
        ),
    ],
)
def test_schedule_sets_expected_learning_rates_with_lr_scales(overrides, expected):
    scales = torch.tensor([1, 0.5] * (2 if MUON in overrides else 1))
    expected_rates = torch.tensor(expected, dtype=torch.float64)[:, None] * scales
    torch.testing.assert_close(record_learning_rates(*overrides.split()), expected_rates)


def test_epoch_interval_counts_epochs_from_max_steps():
    rates = record_learning_rates("task/schedule=cosine", "task.schedule_interval=epoch", max_steps=4)
    assert rates[:, 0].tolist() == pytest.approx([1, 1, 0.5, 0.5])


@pytest.mark.parametrize("task_name", ["classification", "segmentation", "instances", "registration"])
def test_schedule_group_replaces_schedule_of_every_network_task(task_name):
    config = pointlight.compose(f"task={task_name}", "task/schedule=step")
    assert set(config.task.schedule) == {"_target_", "_partial_", "step_size", "gamma"}
    assert config.task.schedule_interval == "epoch"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"task.schedule._target_={SCHEDULERS}.CosineAnnealingLR", "warmup.*task/schedule=NAME"),
        ("task.schedule_interval=batch", "task.schedule_interval"),
        ("task.schedule=null task.schedule_interval=epoch", "task.schedule_interval"),
        ("task.schedule_monitor=val/accuracy", "task.schedule_monitor"),
        ("task/schedule=plateau task.schedule_monitor=null", "task.schedule_monitor"),
        ("task/schedule=plateau data.val_fraction=0", "needs a validation split"),
        ("task/schedule=plateau task.schedule_monitor=val/typo", "val/typo is not logged"),
        ("task/schedule=torch_one_cycle +task.schedule.total_steps=4", "ends after 4 steps"),
        (f"{MUON} +task.optimizer.typo=1", "task.optimizer.*typo"),
        ("+task.optimizer.typo=1", "task.optimizer.*typo"),
        ("task.lr_scales.block=-1", "task.lr_scales.block"),
    ],
)
def test_invalid_setting_raises_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        record_learning_rates(*overrides.split())


def test_muon_multiplies_in_float32_on_the_cpu():
    weight = torch.nn.Parameter(torch.randn(6, 4))
    weight.grad = torch.randn(6, 4)
    optimizer, _ = build_optimizer(torch.optim.Muon, [[weight]], [1])
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profiler:
        optimizer.step()
    products = [event for event in profiler.events() if event.name in ("aten::bmm", "aten::baddbmm")]
    assert {event.input_dtypes[0] for event in products} == {"float"}


def test_muon_matches_separate_muon_and_adamw():
    model = torch.nn.Linear(4, 3)
    reference = copy.deepcopy(model)
    factory = partial(torch.optim.Muon, lr=0.1, weight_decay=0.2, momentum=0.8, betas=(0.5, 0.9))
    optimizer, _ = build_optimizer(factory, [[], list(model.parameters())], [1, 0.5])
    optimizers = [
        optimizer,
        torch.optim.Muon([reference.weight], lr=0.05, weight_decay=0.2, momentum=0.8),
        torch.optim.AdamW([reference.bias], lr=0.05, weight_decay=0.2, betas=(0.5, 0.9)),
    ]
    for inputs in torch.randn(3, 5, 4):
        (model(inputs).square().sum() + reference(inputs).square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "trigger"),
    [
        (MUON, "every_n_train_steps:1"),
        ("task/schedule=warmup_cosine task.schedule.milestones=[2]", "every_n_train_steps:1"),
        ("task/schedule=step task.schedule.step_size=1", "every_n_train_steps:1"),
        (PLATEAU, "every_n_train_steps:1"),
        (PLATEAU, "every_n_epochs:1"),
    ],
)
def test_resume_is_exact(overrides, trigger):
    saver = (
        "+callbacks.saver={_target_:lightning.pytorch.callbacks.ModelCheckpoint,"
        f"dirpath:saved,filename:'{{step}}',save_top_k:-1,{trigger}}}"
    )
    run_command("train", [*TINY_OVERRIDES, *overrides.split(), saver, "run_dir=full"])
    expected = read_checkpoint("full")
    for step in (3, 4) if "steps" in trigger else (4,):
        run_command("train", [f"resume='saved/step={step}.ckpt'", f"run_dir=resumed_{step}"])
        resumed = read_checkpoint(f"resumed_{step}")
        torch.testing.assert_close(resumed["state_dict"], expected["state_dict"], rtol=0, atol=0)
        assert (
            resumed["optimizer_states"][0]["param_groups"] == expected["optimizer_states"][0]["param_groups"]
        )


def test_explicit_muon_scaling_replaces_the_default():
    def measure_update_norm(**arguments):
        weight = torch.nn.Parameter(torch.zeros(4, 100))
        weight.grad = torch.eye(4, 100)
        build_optimizer(partial(RMSMatchedMuon, **arguments), [[weight]], [1])[0].step()
        return weight.norm().item()

    ratio = measure_update_norm() / measure_update_norm(adjust_lr_fn="original")
    assert ratio == pytest.approx(0.2 * math.sqrt(100), rel=0.01)


@pytest.mark.parametrize(
    ("target", "expected"),
    [("torch.optim.Muon", None), ("pointlight.models.RMSMatchedMuon", "match_rms_adamw")],
)
def test_extended_run_keeps_muons_scaling(target, expected):
    run_command("train", [*TINY_OVERRIDES, f"task.optimizer._target_={target}", "run_dir=run"])
    run_command("train", ["resume=run", "trainer.max_epochs=4"])
    assert read_checkpoint("run")["optimizer_states"][0]["param_groups"][0]["adjust_lr_fn"] == expected


def test_unused_lr_scales_are_reported_and_keep_their_groups():
    config = pointlight.compose(
        *TINY_OVERRIDES, "task.schedule=null", "+task.lr_scales={typo:2,blocks:3,head:4}"
    )
    task = pointlight.runs.instantiate(config.task, info=pointlight.build_data(config).describe())
    assert task.find_unused_settings() == ["lr_scales.typo", "lr_scales.blocks"]  # `block` matches first
    groups = task.configure_optimizers().param_groups
    assert [bool(group["params"]) for group in groups] == [True, True, False, False, True]
    assert [group["lr"] / LEARNING_RATE for group in groups] == pytest.approx([1, 0.5, 2, 3, 4])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "arguments", [{}, {"nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5}]
)
def test_batched_muon_matches_torchs_muon(device, arguments):
    torch.manual_seed(0)
    shapes = (16, 16), (48, 16), (16, 40), (8, 24), (24, 8)
    optimizers = [
        muon_class([torch.nn.Parameter(torch.zeros(shape, device=device)) for shape in shapes], **arguments)
        for muon_class in (BatchedMuon, torch.optim.Muon)
    ]
    actual, expected = (optimizer.param_groups[0]["params"] for optimizer in optimizers)
    for step in range(4):
        for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
            has_grad = (step, index) != (2, 1)  # a step with other shapes cannot use the CUDA graph
            first.grad = second.grad = torch.randn_like(first) * 10**index if has_grad else None
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1 * (step + 1)
            optimizer.step()
    for first, second in zip(actual, expected, strict=True):
        assert (first - second).norm() < 0.03 * second.norm()  # bfloat16 products
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
