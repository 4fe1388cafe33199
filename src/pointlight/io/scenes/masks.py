"""The names that other tools give to masks."""

from pathlib import Path

from pointlight.io.image import IMAGE_SUFFIXES
from pointlight.io.scenes.extra_maps import find_map_directories
from pointlight.io.scenes.path_resolver import PathResolver

_INVERTED_PREFIX = "dynamic_mask_"  # instant-ngp's masks are nonzero at the pixels to ignore
_MARKED_NAMES = (
    "{name}.mask.png",
    "{stem}.mask.png",
    "{name}_mask.png",
    "{stem}_mask.png",
    "mask_{stem}.png",
    _INVERTED_PREFIX + "{stem}.png",
)
"""Names that cannot be mistaken for the image, and so may also be beside it."""
_MASK_NAMES = ("{name}.png", "{name}", *_MARKED_NAMES)


def find_mask_directories(root: Path) -> list[Path]:
    """Returns the directories `masks`, `mask` and `masks_N` in `root`, by increasing downscale factor N."""
    return find_map_directories(root, "mask")


def find_mask_in_directory(resolver: PathResolver, directory: Path, image_path: str) -> Path | None:
    """Returns the mask of `image_path`, which is relative to the image directory, in a mask `directory`."""
    return _find_named_mask(resolver, directory / image_path, directory, _MASK_NAMES)


def find_mask_beside_image(resolver: PathResolver, image_path: Path) -> Path | None:
    return _find_named_mask(resolver, image_path, image_path.parent, _MARKED_NAMES)


def is_inverted_mask(path: Path) -> bool:
    return path.name.startswith(_INVERTED_PREFIX)


def _find_named_mask(resolver: PathResolver, path: Path, root: Path, names: tuple[str, ...]) -> Path | None:
    """Returns the first file that has one of `names` in place of the image's name in `path`."""
    stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name
    directories = path.parent.relative_to(root).parts
    candidates = (
        resolver.find_relative(root, [*directories, name.format(name=path.name, stem=stem)], IMAGE_SUFFIXES)
        for name in names
    )
    return next(filter(None, candidates), None)
