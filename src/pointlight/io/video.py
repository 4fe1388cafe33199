"""Video encoding and decoding with the ffmpeg executable bundled in imageio-ffmpeg."""

import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts")
MAX_VIDEO_DIMENSION = 8192


def write_video(frames: Iterable[np.ndarray], path: Path, size: tuple[int, int], fps: float) -> None:
    """Streams (H, W, 3) uint8 `frames` to an H.264 file. The width and height in `size` must be even.

    Raises:
        OSError: ffmpeg failed, as on a full disk. An existing file at `path` is unchanged.
    """
    import imageio_ffmpeg

    # `imageio_ffmpeg.write_frames` is not used, because it ignores ffmpeg's exit status.
    with atomic_path(path) as temporary_path, tempfile.TemporaryFile() as error_log:
        command = [
            *(imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-xerror"),
            *("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{size[0]}x{size[1]}", "-r", str(fps), "-i", "-"),
            *("-vcodec", "libx264", "-pix_fmt", "yuv420p", "-crf", "18", "-preset", "veryfast"),
            *("-movflags", "+faststart", f"file:{temporary_path}"),
        ]
        # The pipe breaks if ffmpeg exits early, which its exit status then reports.
        with (
            suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=error_log) as encoder,
        ):
            assert encoder.stdin is not None
            for frame in frames:
                encoder.stdin.write(frame.tobytes())
        error_log.seek(0)
        errors = error_log.read().decode(errors="replace").splitlines()
        # Some versions log a failed write and still exit with 0.
        if encoder.wait() != 0 or errors:
            reason = errors[-1] if errors else f"exit status {encoder.returncode}"
            raise OSError(f"{path}: ffmpeg could not write the video: {reason}")


def read_gray_frames(path: Path, side: int) -> Iterator[np.ndarray]:
    """Yields each frame as (side, side) uint8."""
    output_options = ["-vf", f"scale={side}:{side}:flags=area", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    with _run_decoder(path, output_options) as stream:
        while len(data := stream.read(side * side)) == side * side:
            yield np.frombuffer(data, np.uint8).reshape(side, side)


def extract_frames(path: Path, indices: Sequence[int], output_directory: Path) -> None:
    """Writes the frames at `indices` as `00001.jpg` and so on, rotated as the video's metadata states."""
    output_directory.mkdir(parents=True, exist_ok=True)
    pattern = "file:" + str(output_directory).replace("%", "%%") + "/%05d.jpg"
    with _run_decoder(
        path, ["-vf", f"select='{_format_selection(indices)}'", "-qmin", "1", "-q:v", "2", pattern]
    ) as stream:
        stream.read()


def _format_selection(indices: Sequence[int]) -> str:
    """Returns a balanced sum, because ffmpeg limits the depth of an expression."""
    if len(indices) == 1:
        return f"eq(n,{indices[0]})"
    middle = len(indices) // 2
    return f"({_format_selection(indices[:middle])}+{_format_selection(indices[middle:])})"


@contextmanager
def _run_decoder(path: Path, output_options: Sequence[str]) -> Iterator[IO[bytes]]:
    """Yields ffmpeg's standard output. Frames are neither duplicated nor dropped to fit a frame rate."""
    import imageio_ffmpeg

    command = [
        *(imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-nostdin", "-protocol_whitelist", "file"),
        *("-i", f"file:{path}", "-map", "0:V:0", "-fps_mode", "passthrough", *output_options),
    ]
    with tempfile.TemporaryFile() as error_log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=error_log) as decoder:
            assert decoder.stdout is not None
            yield decoder.stdout
        if decoder.returncode != 0:
            error_log.seek(0)
            reason = error_log.readline().decode(errors="replace").strip()
            raise InputError(f"{path}: ffmpeg could not extract the video's frames: {reason}")
