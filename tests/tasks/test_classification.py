import pytest

import pointlight

PTV3 = "model.enc_depths=[1,1] model.enc_channels=[16,16]"


@pytest.mark.parametrize(
    "overrides", ["data.batch_size=1", "data.batch_size=2 ++trainer.accumulate_grad_batches=2"]
)
def test_training_accepts_one_cloud_per_forward_pass(tmp_path, overrides):
    arguments = (
        f"experiment=shapes_ptv3 {PTV3} data.train_size=4 data.test_size=1 data.num_points=32 {overrides}"
    )
    config = pointlight.compose(*arguments.split(), "trainer.max_epochs=1", f"run_dir={tmp_path}")
    initial_task = pointlight.build_task(config, pointlight.build_data(config))
    run = pointlight.train(config)
    assert "test/accuracy" in run.metrics
    norm = run.task.model.head[1]
    assert norm.running_var.eq(1).all()
    assert not norm.bias.equal(initial_task.model.head[1].bias)
