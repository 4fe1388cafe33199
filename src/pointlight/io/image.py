"""Images and masks in their stored orientation, because camera calibrations ignore EXIF rotation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from pointlight.errors import InputError
from pointlight.io.atomic import atomic_path

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm")
HEIF_SUFFIXES = (".heic", ".heif")
MAX_PIXELS = 1 << 28
Size = tuple[int, int]

# Pillow's default limit would reject images from a 200-megapixel phone camera.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or MAX_PIXELS, MAX_PIXELS)

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM")
_INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def read_image_size(path: Path) -> Size:
    """Returns (width, height), reading only the header."""
    with _open_image(path) as image:
        return image.size[::-1] if _get_applied_orientation(image) > 4 else image.size


def read_quarter_turns(path: Path) -> int:
    """Returns the clockwise quarter turns of the EXIF orientation, or 0 if it mirrors or is absent."""
    with _open_image(path) as image:
        # PNG's override of this method decodes the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return {6: 1, 3: 2, 8: 3}.get(orientation, 0)


def read_lens_tags(path: Path) -> tuple[str, ...]:
    """Returns the EXIF tags Make, Model, LensModel and FocalLength."""
    with _open_image(path) as image:
        exif = image.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    return tuple(str(tags.get(ExifTags.Base[name])) for name in ("Make", "Model", "LensModel", "FocalLength"))


def read_image(path: Path, size: Size | None = None) -> Tensor:
    """Returns (3, H, W) uint8, or (4, H, W) if any pixel is not opaque; resampled to `size` if given."""
    with _open_image(path) as image:
        # A JPEG decodes faster at 1/2, 1/4 or 1/8 size; `box` then holds its fractional extent.
        draft = image.draft(None, size) if size else None
        box = draft[1] if draft else None
        image = _convert_to_8bit(image)
        if size and (size != image.size or box not in (None, (0, 0, *size))):
            image = image.resize(size, Image.Resampling.BICUBIC, box)
        # This holds the GIL for half as long as `image.split()`, which limits the decoding threads.
        bands = [np.frombuffer(image.tobytes("raw", name), np.uint8) for name in image.getbands()]
    is_opaque = len(bands) == 3 or bands[3].min() == 255
    return torch.from_numpy(np.stack(bands[:3] if is_opaque else bands)).view(-1, image.height, image.width)


def read_mask(path: Path, size: Size) -> Tensor:
    """Returns (H, W) bool at `size`: False where the image is zero or fully transparent.

    Lossy compression leaves noise around zero, so JPEG and WebP are thresholded at half of their maximum.
    """
    with _open_image(path) as image:
        is_lossy = image.format in ("JPEG", "MPO", "WEBP")
        # Values below 256 would be lost in the conversion of 16 bits to 8.
        pixels = np.asarray(_convert_to_8bit(image, lambda values: np.minimum(values, 255)))
    brightness = pixels[..., :3].max(2)
    is_valid = brightness > (brightness.max() // 2 if is_lossy else 0)
    if pixels.shape[2] == 4 and pixels[..., 3].min() < 255:
        is_valid = (pixels[..., 3] > 0) & (is_valid | (brightness.max() == 0))
    resized = Image.fromarray(is_valid).convert("L").resize(size, Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)) > 127


def read_pixel_values(path: Path) -> np.ndarray:
    """Returns the stored (H, W) or (H, W, C) values in their own dtype; for a palette image, the indices."""
    with _open_image(path) as image:
        if (orientation := _get_applied_orientation(image)) in _INVERSE_TRANSPOSES:
            return np.array(image.transpose(_INVERSE_TRANSPOSES[orientation]))
        return np.array(image)


def to_pixels(image: Tensor) -> np.ndarray:
    """Converts a (C, H, W) `image` in [0, 1] to (H, W, C) uint8 on the host."""
    pixels = (image.detach().clamp(0, 1) * 255).round().to(torch.uint8)
    return pixels.permute(1, 2, 0).contiguous().cpu().numpy()


def write_image(pixels: np.ndarray, path: Path) -> None:
    """Writes (H, W, 3) uint8 `pixels` in the format given by the suffix of `path`."""
    with atomic_path(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, compress_level=1, quality=95)


def convert_heif_to_jpeg(path: Path, output_path: Path) -> None:
    """Writes the upright pixels of a HEIF image, with its EXIF tags and color profile."""
    import pi_heif

    pi_heif.register_heif_opener()
    with _open_image(path, ("HEIF", *_FORMATS)) as image:
        upright_image = ImageOps.exif_transpose(image).convert("RGB")
    metadata = {
        key: upright_image.info[key] for key in ("exif", "icc_profile") if upright_image.info.get(key)
    }
    upright_image.save(output_path, quality=95, subsampling=0, **metadata)


@contextmanager
def _open_image(path: Path, formats: tuple[str, ...] = _FORMATS) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} exceeds the limit of {MAX_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: damaged, or not an image in one of {', '.join(formats)}") from error
    except (EOFError, OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot read the image: {error}") from error


def _get_applied_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation that Pillow applies on decoding, which it does only for TIFF."""
    return image.getexif().get(ExifTags.Base.Orientation, 1) if image.format == "TIFF" else 1


def _convert_to_8bit(
    image: Image.Image, reduce_16bit: Callable[[np.ndarray], np.ndarray] = lambda values: values >> 8
) -> Image.Image:
    if (orientation := _get_applied_orientation(image)) in _INVERSE_TRANSPOSES:
        image = image.transpose(_INVERSE_TRANSPOSES[orientation])
    if image.mode == "F":
        raise ValueError("its pixels are floating point; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale instead of scaling it.
        image = Image.fromarray(reduce_16bit(np.asarray(image).clip(0, 65535)).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)
