import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from commem.errors import InputError
from commem.images import conversion
from commem.images.conversion import to_rgb

COLOR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]


def save_and_open(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return Image.open(buffer)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_matches_pillow_conversion(mode):
    image = save_and_open(Image.fromarray(COLOR).convert(mode), "JPEG")
    assert np.array_equal(to_rgb(image), image.convert("RGB"))


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "PNG"), ("RGB", "WEBP"), ("RGB", "TIFF"), ("RGBA", "PNG"), ("CMYK", "TIFF")]
)
def test_lossless_formats_preserve_colors(mode, format):
    assert np.array_equal(to_rgb(save_and_open(Image.fromarray(COLOR).convert(mode), format, lossless=True)), COLOR)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (GRAY, "PNG"),
        (GRAY.astype(np.uint16) * 257, "PNG"),
        ((GRAY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GRAY.astype(np.int32) * 257, "TIFF"),
        (GRAY.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_grayscale_bit_depths_convert_to_eight_bits(values, format):
    assert np.array_equal(to_rgb(save_and_open(Image.fromarray(values), format)), np.dstack([GRAY] * 3))


def test_palette_colors_are_preserved_and_transparent_entry_is_white():
    image = Image.fromarray(np.array([[0, 1]], dtype=np.uint8))
    image.putpalette([10, 20, 30, 0, 0, 0])
    assert np.asarray(to_rgb(save_and_open(image, "PNG", transparency=1))).tolist() == [[[10, 20, 30], [255, 255, 255]]]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparent_pixels_become_white(mode):
    assert np.all(np.asarray(to_rgb(save_and_open(Image.new(mode, (2, 2)), "PNG"))) == 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turn_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(format, orientation, turn_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = save_and_open(Image.fromarray(np.rot90(COLOR, turn_count)), format, exif=exif, lossless=True)
    assert np.array_equal(to_rgb(image), COLOR)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA"]), st.integers(1, 8))
def test_conversion_is_idempotent(mode, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    converted = to_rgb(save_and_open(Image.fromarray(COLOR).convert(mode), "PNG", exif=exif))
    assert converted.mode == "RGB"
    assert np.array_equal(to_rgb(converted), converted)


def test_value_range_and_pixel_limit_errors(monkeypatch):
    with pytest.raises(InputError, match="8 or 16 bits"):
        to_rgb(Image.new("F", (2, 2), -3.0))
    monkeypatch.setattr(conversion, "MAX_PIXELS", 50)
    with pytest.raises(InputError, match="9 x 6 pixels is over the limit of 50"):
        to_rgb(Image.fromarray(COLOR))


def encode_16_bit_png(values):
    """Encodes `values` manually, because Pillow cannot write color files with 16 bits per channel."""
    height, width, channels = values.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND",
    ]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return Image.open(io.BytesIO(b"\x89PNG\r\n\x1a\n" + body))


def encode_16_bit_tiff(values):
    height, width, _ = values.shape
    pixels = values.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return Image.open(io.BytesIO(b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory))


ENCODINGS_16_BIT = {
    "gray PNG": (GRAY, lambda values: save_and_open(Image.fromarray(values), "PNG")),
    "gray TIFF": (GRAY, lambda values: save_and_open(Image.fromarray(values), "TIFF")),
    "color PNG": (COLOR, encode_16_bit_png),
    "opaque PNG": (COLOR, lambda values: encode_16_bit_png(np.dstack([values, np.full(GRAY.shape, 65535)]))),
    "color TIFF": (COLOR, encode_16_bit_tiff),
    "color PPM": (COLOR, lambda values: Image.open(io.BytesIO(b"P6 9 6 65535\n" + values.astype(">u2").tobytes()))),
}


@pytest.mark.parametrize("encoding", ENCODINGS_16_BIT)
def test_lower_bit_depth_stored_in_16_bits_is_rejected(encoding):
    original, encode = ENCODINGS_16_BIT[encoding]
    assert np.array_equal(to_rgb(encode(original.astype(np.uint16) * 257)), Image.fromarray(original).convert("RGB"))
    for bits in (8, 10, 12, 14):
        with pytest.raises(InputError, match=r"as with \d+-bit data"):
            to_rgb(encode(original.astype(np.uint16) << (bits - 8)))


@pytest.mark.parametrize("encoding", ENCODINGS_16_BIT)
@pytest.mark.parametrize("outliers", [[65535], [20000], [65535, 65535]])
def test_outliers_do_not_hide_twelve_bit_data(encoding, outliers):
    original, encode = ENCODINGS_16_BIT[encoding]
    values = original.astype(np.uint16) << 4
    for column, outlier in enumerate(outliers):
        values[0, column] = outlier
    with pytest.raises(InputError, match=r"as with 1[23]-bit data"):  # Pillow rounds PPM values up
        to_rgb(encode(values))


@pytest.mark.parametrize("encoding", ENCODINGS_16_BIT)
def test_sparse_sixteen_bit_images_are_read(encoding):
    original, encode = ENCODINGS_16_BIT[encoding]
    mask, star_field = np.zeros_like(original, np.uint16), original.astype(np.uint16) * 4
    mask[0, 0] = star_field[0, 0] = 65535
    star_field[0, 1] = 30000
    for values in (mask, star_field):
        expected = Image.fromarray((values // 256).astype(np.uint8)).convert("RGB")
        assert np.abs(np.asarray(to_rgb(encode(values)), int) - expected).max() <= 1


def build_exif(*entries):
    """Returns an EXIF block of `entries`, each (tag, type, count, four value bytes)."""
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


ORIENTATION_6 = (274, 3, 1, b"\6")
MALFORMED_EXIF = {  # the block, and the expected count of clockwise quarter turns
    "invalid header": (b"Exif\0\0XX*\0\x08\0\0\0", 0),
    "truncated header": (b"Exif\0\0II*\0", 0),
    "text orientation": (build_exif((274, 2, 2, b"6")), 0),
    "text resolution": (build_exif(ORIENTATION_6, (282, 2, 3, b"72")), 1),
    "float make": (build_exif((271, 11, 1, struct.pack("<f", 1.5)), ORIENTATION_6), 1),
    "text GPS pointer": (build_exif(ORIENTATION_6, (34853, 2, 3, b"no")), 1),
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("case", MALFORMED_EXIF)
def test_malformed_exif_does_not_prevent_decoding(format, case):
    exif, turn_count = MALFORMED_EXIF[case]
    image = save_and_open(Image.fromarray(COLOR), format, exif=exif, dpi=(72, 72))
    assert np.array_equal(to_rgb(image), np.rot90(image.convert("RGB"), -turn_count))


@pytest.mark.parametrize("tag", [254, 282, 34665])
def test_mistyped_tiff_tag_does_not_prevent_decoding(tag):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[274], tags[65000] = 6, "72"
    buffer = io.BytesIO()
    Image.fromarray(np.rot90(COLOR)).save(buffer, "TIFF", tiffinfo=tags)
    content = buffer.getvalue().replace(struct.pack("<HH", 65000, 2), struct.pack("<HH", tag, 2))
    assert np.array_equal(to_rgb(Image.open(io.BytesIO(content))), COLOR)


def test_truncated_pixels_still_raise():
    buffer = io.BytesIO()
    Image.fromarray(COLOR).save(buffer, "PNG", exif=MALFORMED_EXIF["invalid header"][0])
    with pytest.raises(OSError, match="truncated"):
        to_rgb(Image.open(io.BytesIO(buffer.getvalue()[:-60])))


def test_dark_images_with_unambiguous_bit_depth_are_read():
    for dark_pixels in (GRAY // 16, GRAY * 0):
        for values in (dark_pixels, dark_pixels.astype(np.uint16) * 257):
            assert np.array_equal(to_rgb(save_and_open(Image.fromarray(values), "PNG")), np.dstack([dark_pixels] * 3))


def test_raw_file_thumbnail_is_rejected():
    with pytest.raises(InputError, match="camera raw"):
        to_rgb(save_and_open(Image.fromarray(COLOR), "TIFF", tiffinfo={254: 1}))


def test_heic_orientation_is_applied_and_import_registers_openers(tmp_path):
    upright = Image.fromarray(GRAY).resize((96, 64), Image.Resampling.NEAREST).convert("RGB")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.HEIC", exif=exif.tobytes(), quality=-1, chroma=444)
    with Image.open(tmp_path / "a.HEIC") as image:
        assert np.abs(np.asarray(to_rgb(image), int) - upright).max() <= 2
    # An AVIF file may declare itself with the brand that the two formats share.
    upright.save(tmp_path / "b.avif")
    (tmp_path / "b.avif").write_bytes((tmp_path / "b.avif").read_bytes().replace(b"ftypavif", b"ftypmif1"))
    script = "import commem.images.conversion, PIL.Image\n"
    script += "print(*(PIL.Image.open(name).format for name in ('a.HEIC', 'b.avif')))"
    project_directory = conversion.__file__.rpartition("commem")[0]
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env={"PYTHONPATH": project_directory}, text=True
    )
    assert output.split() == ["HEIF", "AVIF"]
