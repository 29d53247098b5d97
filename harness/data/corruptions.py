"""The corruptions of ImageNet-C (Hendrycks and Dietterich, 2019): parsing `@NAME:SEVERITY`, and applying them.

The corruption library loads OpenCV, scikit-image and numba, so it is imported only when images are hashed or decoded.
"""

import functools
import hashlib
import threading
from dataclasses import dataclass
from importlib import metadata
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from commem.errors import InputError, make_unknown_name_error
from harness.environment import preserve_environment

ALL_CORRUPTIONS = "all"
SEVERITIES = range(1, 6)
# Corruptions by ImageNet-C archive, in the order of the standard continual stream.
ARCHIVES = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    "weather": ("snow", "frost", "fog", "brightness"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
    "extra": ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
}
ARCHIVE_BY_CORRUPTION = {name: archive for archive, names in ARCHIVES.items() for name in names}
STANDARD_CORRUPTIONS = tuple(name for name, archive in ARCHIVE_BY_CORRUPTION.items() if archive != "extra")


def parse_corruption(text: str) -> tuple[str, int]:
    """Returns the corruption name and the severity in `text`, such as `gaussian_noise:3`."""
    raw_name, _, severity = (field.strip() for field in text.partition(":"))
    name = raw_name.lower().replace("-", "_").replace(" ", "_")
    if name not in (ALL_CORRUPTIONS, *ARCHIVE_BY_CORRUPTION):
        raise make_unknown_name_error("corruption", raw_name, (ALL_CORRUPTIONS, *ARCHIVE_BY_CORRUPTION))
    if severity not in map(str, SEVERITIES):
        raise InputError(f"@{text} requires a severity from 1 to 5, as in @{name}:5.")
    return name, int(severity)


LIBRARY_NAME = "imagecorruptions-imaug"
CORRUPTION_SIZE = (224, 224)  # the image size for which ImageNet-C's severities were calibrated
HEADER_PREFIX = b"corrupted-1 "  # increment the number when a change to this module changes the pixels
# These use the random generator of scikit-image or numba, and take a `seed` argument for it.
SELF_SEEDED_CORRUPTIONS = ("impulse_noise", "glass_blur")
IMPORT_LOCK = threading.Lock()


@dataclass(frozen=True, slots=True)
class CorruptionSpec:
    corruption: str
    severity: int
    version: str  # of the library

    def to_header(self) -> bytes:
        return HEADER_PREFIX + f"{self.corruption} {self.severity} {self.version}\n".encode()

    @classmethod
    def from_header(cls, line: bytes) -> Self:
        corruption, severity, version = line.removeprefix(HEADER_PREFIX).decode().split()
        return cls(corruption, int(severity), version)

    def require_library(self) -> ModuleType:
        """Returns the library module. Raises InputError if its version is not `version`, as on another cluster node."""
        if (version := get_library_version()) != self.version:
            raise InputError(f"{LIBRARY_NAME} {version} is installed, but the run was planned with {self.version}.")
        with IMPORT_LOCK:
            return _import_library()

    def corrupt_image(self, image: Image.Image, content: bytes) -> Image.Image:
        """Returns `image` corrupted, with a seed derived from `content`, the bytes that it was decoded from."""
        seed = int.from_bytes(hashlib.sha256(f"{self.corruption} {self.severity} ".encode() + content).digest()[:4])
        function = _bind_random_state(np.random.RandomState(seed), self.require_library())[self.corruption]
        seed_options = {"seed": seed} if self.corruption in SELF_SEEDED_CORRUPTIONS else {}
        corrupted = function(
            ImageOps.fit(image, CORRUPTION_SIZE, Image.Resampling.BICUBIC), self.severity, **seed_options
        )
        return Image.fromarray(np.asarray(corrupted).astype(np.uint8))


@functools.cache
def get_library_version() -> str:
    try:
        return metadata.version(LIBRARY_NAME)
    except metadata.PackageNotFoundError:
        raise InputError(
            f"corrupting images requires {LIBRARY_NAME}; run `pip install -e '.[corruptions]'` in the repository root."
        ) from None


@functools.cache
def _import_library() -> ModuleType:
    try:
        with preserve_environment():  # OpenCV sets LD_LIBRARY_PATH and Qt's paths
            from imagecorruptions import corruptions
    except ImportError as error:
        advice = " Install libGL (libgl1 on Debian), or replace opencv-python with opencv-python-headless."
        suffix = advice if ".so" in str(error) else ""
        raise InputError(f"{LIBRARY_NAME} cannot be imported: {error}.{suffix}") from error
    return corruptions


def _bind_random_state(random_state: np.random.RandomState, module: ModuleType) -> dict[str, Any]:
    """Returns the namespace of `module`, with copies of its functions in which `np.random` is `random_state`.

    The library uses NumPy's global generator. Seeding and restoring that is not thread-safe: images are read on several
    threads while a method may also use it.
    """
    namespace = vars(module) | {"np": SimpleNamespace(**vars(np) | {"random": random_state})}
    for name, value in vars(module).items():
        if isinstance(value, FunctionType) and value.__module__ == module.__name__:
            namespace[name] = FunctionType(value.__code__, namespace, name, value.__defaults__)
    return namespace
