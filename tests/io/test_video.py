import shlex
import sys

import numpy as np
import pytest

from pointlight.io.video import write_video

imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
@pytest.mark.parametrize("written_fraction", [0.1, 0.999])
def test_failed_write_raises_and_keeps_existing_video(tmp_path, monkeypatch, written_fraction):
    frames = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)
    path = tmp_path / "out" / "orbit.mp4"
    write_video(frames, path, (64, 64), 30)
    original = path.read_bytes()
    # With a file size limit and SIGXFSZ ignored, writes fail as they do on a full disk.
    block_count = int(written_fraction * len(original) / 512)
    executable = shlex.quote(imageio_ffmpeg.get_ffmpeg_exe())
    wrapper = tmp_path / "ffmpeg"
    wrapper.write_text(f'#!/bin/sh\ntrap "" XFSZ\nulimit -f {block_count}\nexec {executable} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(wrapper))
    with pytest.raises(OSError, match=r"orbit\.mp4: ffmpeg could not write"):
        write_video(frames, path, (64, 64), 30)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == original
