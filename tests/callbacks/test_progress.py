from types import SimpleNamespace

from pointlight.callbacks import StepProgressBar


def test_bar_prints_the_metrics_of_its_own_step(capsys):
    trainer = SimpleNamespace(max_epochs=None, max_steps=9, global_step=0, progress_bar_metrics={})
    progress = StepProgressBar()
    progress._trainer = trainer
    progress.on_train_start(trainer, None)
    progress._bar.last_print_t -= 60  # as if the interval between two lines had passed
    trainer.global_step = 4
    trainer.progress_bar_metrics["loss"] = 0.25
    progress.on_train_batch_end(trainer)
    last_line = capsys.readouterr().err.rpartition("\r")[2]
    progress.on_train_end()
    assert "4/9" in last_line and "loss=0.25" in last_line
