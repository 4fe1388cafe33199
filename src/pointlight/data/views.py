"""A cache of decoded images in device and host memory."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from pointlight.prefetch import map_with_prefetch
from pointlight.structures import Frame, View

log = logging.getLogger(__name__)


class ViewCache:
    """The views of `frames` on `device`. `thread_count` threads decode or pin them before they are used.

    Nothing is cached until `preload_views` is called, which suits a split that is iterated once.
    """

    def __init__(self, frames: Sequence[Frame], device: torch.device, thread_count: int) -> None:
        self.frames = frames
        self.device = device
        self.thread_count = thread_count
        poses = [frame.camera.world_to_camera for frame in frames]
        device_poses = torch.stack(poses).to(device).unbind() if frames else ()
        self._cameras = [
            replace(frame.camera, world_to_camera=pose)
            for frame, pose in zip(frames, device_poses, strict=True)
        ]
        self._device_views: dict[int, View] = {}
        self._host_views: dict[int, View] = {}

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[View]:
        return self.stream_views(range(len(self)))

    def preload_views(self, device_bytes: float, host_bytes: float) -> None:
        """Caches views up to `device_bytes` on the device, then up to `host_bytes` on the host."""
        for view in map_with_prefetch(self._decode_view, range(len(self)), self.thread_count):
            byte_count = view.nbytes
            if byte_count <= device_bytes:
                self._device_views[view.index] = (
                    _clone_image(view) if self.device.type == "cpu" else view.to(self.device)
                )
                device_bytes -= byte_count
            elif byte_count <= host_bytes:
                self._host_views[view.index] = _clone_image(view)
                host_bytes -= byte_count
            else:
                break
        streamed_count = len(self) - len(self._device_views)
        if streamed_count > 0:
            host_count = len(self._host_views)
            log.info(
                f"{len(self._device_views)} images fit on {self.device}. The other {streamed_count} are "
                f"streamed: {host_count} from host memory, {streamed_count - host_count} from disk"
            )

    def stream_views(self, indices: Iterable[int], prefetch_count: int = 0) -> Iterator[View]:
        """Yields the views at `indices`, and prefetches at least `prefetch_count` of them."""
        if len(self._device_views) == len(self):
            return map(self._device_views.__getitem__, indices)
        staged_views = map_with_prefetch(self._stage_view, indices, self.thread_count, prefetch_count)
        return (
            view if view.index in self._device_views else view.to(self.device, non_blocking=True)
            for view in staged_views
        )

    def _decode_view(self, index: int) -> View:
        return replace(self.frames[index].view(index), camera=self._cameras[index])

    def _stage_view(self, index: int) -> View:
        """Returns the view on the device if it is cached there, and otherwise ready to be copied."""
        if index in self._device_views:
            return self._device_views[index]
        view = self._host_views.get(index) or self._decode_view(index)
        return view.pin_memory() if self.device.type == "cuda" else view


def _clone_image(view: View) -> View:
    """Reallocates the image in this thread. In a decoder's fragmented heap it would retain twice its size."""
    return replace(view, image=view.image.clone())
