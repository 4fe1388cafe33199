"""A run on weighted crops of several data sets resumes exactly."""

import torch

from pointlight.io.checkpoint import read_checkpoint


def test_resumed_aerial_run_equals_an_uninterrupted_one(cli, tmp_path, write_tile):
    for name in ("a/train/x.laz", "a/test/y.laz", "b/train/x.laz", "b/test/y.laz"):
        write_tile(tmp_path / name)
    command = [
        *("experiment=aerial_ptv3", f"data.root=[{tmp_path}/a,{tmp_path}/b]", "data.root_weights=[1,2]"),
        *("data.crop_size=12", "data.min_crops=8", "trainer.max_epochs=2", "test=false"),
        *("model.enc_depths=[1,1]", "model.enc_channels=[16,16]", "trainer.accelerator=cpu"),
        *("model.dec_depths=[1]", "model.dec_channels=[16]"),
    ]
    cli.get_exit_status("train", *command, "run_dir=run", cli.make_interrupt_override(step=1))
    cli.train("resume=run", "callbacks.interrupt=null")
    cli.train(*command, "run_dir=expected")
    actual, expected = (read_checkpoint(name)["state_dict"] for name in ("run", "expected"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
