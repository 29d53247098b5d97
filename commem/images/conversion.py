"""Conversion of images in any mode, bit depth or EXIF orientation to upright 8-bit RGB."""

import contextlib
import re
from typing import Any

import numpy as np
import PIL.AvifImagePlugin  # noqa: F401 (registered first, as the HEIF plugin accepts AVIF files it cannot decode)
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from commem.errors import InputError
from commem.lazy import torch

MAX_PIXELS = 150_000_000
FOURTEEN_BIT_LIMIT = 1 << 14
MIN_SATURATED_VALUE = 0xFF00  # the lowest 16-bit value whose high byte is 255
MAX_OUTLIER_FRACTION = 1e-4  # of the pixels; one outlier is allowed in an image of any size
MAX_SATURATED_FRACTION = 0.05  # of the pixels, if every outlier is saturated

pillow_heif.register_heif_opener()


def to_rgb(image: Image.Image) -> Image.Image:
    """Returns a new RGB image with the EXIF orientation applied, composited on white if it has transparency."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(
            f"{image.width} x {image.height} pixels is over the limit of {MAX_PIXELS:,}; downscale the image."
        )
    if _is_preview(image):
        raise InputError("only its thumbnail can be read, as with a camera raw file; export it as JPEG or PNG.")
    is_16_bit_color = _is_16_bit_color(image)  # must precede decoding, which discards the tile descriptors
    image = _apply_orientation(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif is_16_bit_color:
        peaks = np.asarray(image)[..., :3].max(-1).astype(np.uint16) * 256
        _check_bit_depth(int(_drop_outliers(peaks).max()) + 255)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}
    return image


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Returns a copy of `image`, transposed by its EXIF orientation if that tag is readable.

    The copy has no other tags, because `exif_transpose` serializes all of them and raises on a mistyped one.
    """
    upright = image.copy()  # decodes the pixels, whose errors must propagate
    upright.info = {key: value for key, value in image.info.items() if key == "transparency"}
    with contextlib.suppress(Exception):  # Pillow's EXIF parser raises many exception types
        upright.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(upright, in_place=True)
    return upright


def _is_preview(image: Image.Image) -> bool:
    """Returns True for a TIFF whose first frame is marked as reduced-resolution, as in most camera raw formats."""
    subfile_type = getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
    return isinstance(subfile_type, int) and bool(subfile_type & 1) and image.tell() == 0


def _is_16_bit_color(image: Image.Image) -> bool:
    """Returns True if the file has 16 bits per color channel, of which Pillow decodes the high 8."""
    if not image.mode.startswith("RGB"):
        return False
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())
    return 16 in bits or any(re.search(r";16[BLN]|65535", str(tile.args)) for tile in getattr(image, "tile", ()))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescales an integer or float `image` to 8 bits. Pillow's conversion clips at 255 instead of rescaling."""
    values = np.asarray(image)
    min_value, max_value = values.min(), values.max()
    if not 0 <= min_value <= max_value <= 65535:
        raise InputError(
            f"its pixel values range from {min_value} to {max_value}; save it with 8 or 16 bits per channel."
        )
    if image.mode.startswith("I;16") or max_value > 255:
        inliers = _drop_outliers(values)
        if inliers.max() < FOURTEEN_BIT_LIMIT and (inliers % 257).any():  # multiples of 257 are full-scale 8-bit values
            _check_bit_depth(int(inliers.max()))
        values = values // 256
    elif image.mode == "F" and max_value <= 1:
        values = values * 255
    return Image.fromarray(values.round().astype(np.uint8))


def _drop_outliers(values: np.ndarray) -> np.ndarray:
    """Returns the 16-bit `values` without the hot pixels or fill values that would hide a lower bit depth."""
    is_bright = values >= FOURTEEN_BIT_LIMIT
    is_saturated = values.min(where=is_bright, initial=MIN_SATURATED_VALUE) >= MIN_SATURATED_VALUE
    max_count = max(1, values.size * (MAX_SATURATED_FRACTION if is_saturated else MAX_OUTLIER_FRACTION))
    if 0 < is_bright.sum() <= max_count and (inliers := values[~is_bright]).any():
        return inliers
    return values


def _check_bit_depth(max_value: int) -> None:
    """Raises `InputError` if the 16-bit `max_value` fits in 14 bits.

    Sensors store 10, 12 or 14 bits in 16, and one image does not determine the bit depth or whether it is merely dark.
    """
    if max_value < FOURTEEN_BIT_LIMIT:
        raise InputError(
            f"it has 16 bits per channel but no value above {max_value:,}, excluding outliers, as with "
            f"{max(max_value.bit_length(), 8)}-bit data, and would be read as nearly black; scale it to the full "
            "range, or save it with 8 bits per channel."
        )


def to_image(value: Any) -> Image.Image:
    """Converts a tensor [C, H, W] or an array [H, W, C], uint8 or in [0, 1], to a PIL image. Accepts a PIL image."""
    if isinstance(value, Image.Image):
        return value
    if not isinstance(value, np.ndarray | torch.Tensor):
        raise InputError(
            f"expected a PIL image, as from PIL.Image.open(path), a tensor or an array, not {type(value).__name__}."
        )
    shape, pixels = list(value.shape), value
    if isinstance(pixels, torch.Tensor):
        pixels = pixels.detach().cpu().movedim(0, -1) if len(shape) == 3 else pixels.detach().cpu()
        pixels = (pixels.float() if pixels.is_floating_point() else pixels).numpy()
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):  # the channel axis must be at the opposite end
        pixels = np.moveaxis(pixels, 0, -1) if isinstance(value, np.ndarray) else np.moveaxis(pixels, -1, 0)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise InputError(f"an image must be a tensor [C, H, W] or an array [H, W, C], not of shape {shape}.")
    if pixels.dtype != np.uint8:
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise InputError(
                "pixel values must be uint8, or range from 0 to 1. Leave out the transform, because each backbone "
                "applies its own preprocessing."
            )
        pixels = (pixels * 255.0).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
