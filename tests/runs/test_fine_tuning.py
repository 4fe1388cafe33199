"""Frozen submodules, moving averages, loss terms and initial weights, through whole runs."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

import pointlight
from pointlight.errors import InputError
from pointlight.io.checkpoint import read_checkpoint
from pointlight.models.norm_warmup import BatchNormWarmup


def build_task_and_data(cli, *overrides):
    config = pointlight.compose(*cli.get_tiny_overrides("rooms"), *overrides)
    data = pointlight.build_data(config)
    return pointlight.build_task(config, data), data


def fit_task(task, data, *callbacks, accelerator="cpu"):
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=2,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, data)
    return trainer


@pytest.mark.filterwarnings("ignore:.*in eval mode")
@pytest.mark.parametrize("name", ["backbone", "backbone.encoder.0", "backbone.decoder"])
def test_frozen_submodule_keeps_its_state_and_all_others_train(cli, device, name):
    task, data = build_task_and_data(cli, f"task.freeze=[{name}]", "task.ema_decay=0.9")
    initial_state = copy.deepcopy(task.model.state_dict())
    fit_task(task.train(), data, accelerator=device.type)
    for key, value in task.model.state_dict().items():
        if key.startswith(f"{name}."):
            assert torch.equal(value, initial_state[key]), key
        elif key.endswith(("weight", "running_mean")):
            assert not torch.equal(value, initial_state[key]), key


def test_frozen_backbone_stores_nothing_for_the_backward_pass(cli):
    task, data = build_task_and_data(cli, "task.freeze=[backbone]")
    batch = data.training_input(data.train_set.load([0]))
    assert not task.model.backbone(batch).feat.requires_grad
    assert task.loss(batch).requires_grad


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.freeze=[backbone.encodr]"], "no submodule backbone.encodr.*encoder, decoder"),
        (["task.freeze=backbone"], "must be a list"),
        (["task.freeze=[backbone,head]"], "no parameter to train"),
        (["task.freeze=[backbone]", "+task.lr_scales.decoder=0.5"], "lr_scales.decoder has no effect"),
        (["task.ema_decay=1"], "between 0 and 1"),
        (["task.losses.cross_entropy.class_weights=equal"], "null, balanced or a list"),
    ],
)
def test_invalid_setting_raises_input_error(cli, overrides, message):
    with pytest.raises(InputError, match=message):
        build_task_and_data(cli, *overrides)


def test_resume_is_exact_with_freeze_average_and_balanced_weights(cli):
    overrides = [
        *cli.get_tiny_overrides("rooms"),
        "task.freeze=[backbone.encoder.0]",
        "task.ema_decay=0.9",
        "task.losses.cross_entropy.class_weights=balanced",
        "test=false",
    ]
    cli.train(*overrides, "run_dir=whole")
    interrupt = cli.make_interrupt_override(hook="on_train_batch_end", step=3)
    cli.get_exit_status("train", *overrides, interrupt, "run_dir=parts")
    assert read_checkpoint("parts")["global_step"] < 8
    cli.train("resume=parts", "callbacks.interrupt=null")
    cli.assert_same_weights("parts", "whole")
    metrics = cli.read_metrics("whole")
    term_sum = metrics["train/loss/cross_entropy"] + metrics["train/loss/lovasz"]
    assert term_sum == pytest.approx(metrics["train/loss"], rel=1e-5)

    cli.train("resume=parts", "task.freeze=[]", "trainer.max_epochs=3")
    key = "model.backbone.encoder.0.entry.weight"
    assert not torch.equal(*(read_checkpoint(run)["state_dict"][key] for run in ("parts", "whole")))


def test_validation_and_checkpoint_have_the_moving_average(cli, device):
    task, data = build_task_and_data(cli, "task.ema_decay=0.3")

    class ReferenceAverage(Callback):
        average = task.model.head.weight.detach().clone()

        def on_train_batch_end(self, trainer, *_):
            self.current = task.model.head.weight.detach().cpu().clone()
            decay = min(0.3, trainer.global_step / (trainer.global_step + 9))
            self.average = decay * self.average + (1 - decay) * self.current

        def on_validation_batch_start(self, *_):
            torch.testing.assert_close(task.model.head.weight.cpu(), self.average)

    reference = ReferenceAverage()
    fit_task(task, data, reference, accelerator=device.type).save_checkpoint("average.ckpt")
    checkpoint = read_checkpoint("average.ckpt")
    torch.testing.assert_close(checkpoint["state_dict"]["model.head.weight"], reference.average)
    assert torch.equal(checkpoint["current_model_state"]["model.head.weight"], reference.current)


def test_balanced_weights_give_each_training_class_the_same_total(cli):
    task, data = build_task_and_data(cli, "task.losses.cross_entropy.class_weights=balanced")
    fit_task(task, data)
    labels = data.train_set.load(list(range(8))).label
    counts = labels[labels >= 0].bincount()
    torch.testing.assert_close(task.losses[0].class_weights * counts, (counts.sum() / 4).expand(4))


@pytest.mark.parametrize("call_count", [1, 2])
def test_norm_warmup_equals_a_scheduled_momentum(device, call_count):
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=0.01), nn.BatchNorm1d(3, momentum=0.5)).to(device)
    reference = copy.deepcopy(model)
    warmup = BatchNormWarmup(model)
    for step in [*range(15), 5000]:
        x = 3 * torch.randn(20, 3, device=device) + step % 7
        warmup.record_statistics(step)
        reference[0].momentum = max(0.01, 10 / (10 + step))  # The second layer's is high enough already.
        for _ in range(call_count):
            model(x)
            reference(x)
        warmup.rescale_update()
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("submodule", ["", "model", "model.backbone"])
def test_weights_take_a_plain_state_dict(cli, submodule):
    source, _ = build_task_and_data(cli, "seed=7")
    state = source.get_submodule(submodule).state_dict()
    torch.save({f"module.{name}": value for name, value in state.items()}, "plain.pth")
    overrides = [*cli.get_tiny_overrides("rooms"), "task.freeze=[backbone]", "trainer.max_steps=1"]
    cli.train(*overrides, "weights=plain.pth", "test=false", "run_dir=run")
    actual = pointlight.load_task("run").model.backbone.state_dict()
    torch.testing.assert_close(actual, source.model.backbone.state_dict(), rtol=0, atol=0)


def test_unusable_weights_are_refused(cli):
    overrides = [*cli.get_tiny_overrides("rooms"), "weights=plain.pth"]
    torch.save(nn.Linear(2, 2).state_dict(), "plain.pth")
    assert "most names of the state dict" in cli.get_exit_status("train", *overrides)
    torch.save([1, 2], "plain.pth")
    assert "or a state dict" in cli.get_exit_status("train", *overrides)
    torch.save(build_task_and_data(cli, "data.features=[normal]")[0].state_dict(), "plain.pth")
    assert "task.freeze would keep" in cli.get_exit_status("train", *overrides, "task.freeze=[backbone]")


@pytest.mark.parametrize(
    ("kind", "source_settings", "settings"),
    [
        ("rooms", ["data.val_fraction=0.25"], ["data.val_fraction=0.5"]),
        ("rooms", ["+data.train_split=test", "data.test_split=train"], []),
        ("shapes", [], ["data.val_fraction=0.25"]),
        ("splat", ["data.test_every=3"], ["data.test_every=4"]),
    ],
)
def test_run_from_weights_keeps_the_splits_of_its_source(cli, kind, source_settings, settings):
    overrides = [*cli.get_tiny_overrides(kind), "trainer.max_steps=1", "test=false"]
    cli.train(*overrides, *source_settings, "run_dir=source")
    cli.train(*overrides, *settings, "weights=source", "run_dir=tuned")
    cli.train("resume=tuned", "trainer.max_steps=2")
    expected = read_checkpoint("source")["pointlight"]["info"]["splits"]
    assert read_checkpoint("tuned")["pointlight"]["info"]["splits"] == expected
    if kind != "splat":
        data = pointlight.load_run("tuned").data
        assert (data.train_set.names, data.test_set.names) == (expected["train"], expected["test"])
    assert "keeps their splits" in Path("tuned/train.log").read_text()


def test_run_from_weights_on_more_data_does_not_score_the_scans_of_its_source(cli):
    overrides = [*cli.get_tiny_overrides("rooms"), "trainer.max_steps=1", "test=false"]
    cli.train(*overrides, "run_dir=source")
    trained_names = read_checkpoint("source")["pointlight"]["info"]["splits"]["train"]
    overrides += ["data.train_size=16", "data.val_fraction=0.5"]
    holdout_names = pointlight.build_data(pointlight.compose(*overrides)).val_set.names
    expected = [name for name in holdout_names if name not in trained_names]
    assert 0 < len(expected) < len(holdout_names)
    cli.train(*overrides, "weights=source", "run_dir=tuned")
    cli.train("resume=tuned", "trainer.max_steps=2")
    assert read_checkpoint("tuned")["pointlight"]["info"]["splits"]["val"] == expected
    assert pointlight.load_run("tuned").data.val_set.names == expected


def test_run_from_weights_that_were_trained_on_its_whole_test_split_is_refused(cli):
    overrides = [*cli.get_tiny_overrides("rooms"), "trainer.max_steps=1", "test=false"]
    cli.train(*overrides, "+data.train_split=[train,test]", "run_dir=source")
    message = cli.get_exit_status("train", *overrides, "data.train_size=10", "weights=source")
    assert "leaves no scan to test" in message and "data.test_split" in message


class InputRecorder(nn.Module):
    def forward(self, logits, labels, features, batch):
        self.inputs = logits, features, batch
        return features.square().mean()


@pytest.mark.parametrize("experiment", ["rooms_ptv3", "rooms_pointgroup", "shapes_ptv3"])
def test_loss_receives_the_batch_and_the_input_of_the_head(experiment):
    config = pointlight.compose(f"experiment={experiment}", "data.train_size=4", "data.num_points=100")
    config.task.losses = {"recorder": {"_target_": f"{__name__}.InputRecorder"}}
    data = pointlight.build_data(config)
    task = pointlight.build_task(config, data).eval()
    batch = data.training_input(data.train_set[[0, 1]])
    task.loss(batch)
    logits, features, received_batch = task.losses[0].inputs
    assert received_batch is batch and features.requires_grad
    assert torch.equal(task.model.head(features), logits)


def test_bn_warmup_changes_only_the_running_statistics(cli):
    states = []
    for is_enabled in (False, True):
        overrides = [*cli.get_tiny_overrides("rooms"), "model.bn_momentum=0.01", "trainer.max_steps=2"]
        cli.train(*overrides, f"task.bn_warmup={is_enabled}", "test=false", f"run_dir=warmup_{is_enabled}")
        states.append(read_checkpoint(f"warmup_{is_enabled}")["state_dict"])
    changed_names = {name for name, value in states[0].items() if not torch.equal(value, states[1][name])}
    assert {name.rpartition(".")[2] for name in changed_names} == {"running_mean", "running_var"}
