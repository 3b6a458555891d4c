"""Still images, and the geometry and transparency rules that video frames share with them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError

from lightning_cosmos.errors import explained
from lightning_cosmos.media.flaws import check_jpeg_pixels, closed_jpeg, plain_png
from lightning_cosmos.media.signatures import JPEG, PNG
from lightning_cosmos.storage.reading import Source, UnreadableFile

Size = tuple[int, int]  # height, width

MAX_PIXELS = 1 << 27  # above 16K video and 108-megapixel photos
TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS:,} pixels per frame; scale it down"

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_EXIF_ORIENTATION = 0x0112
_JPEG_FILL = 128  # what the decoder puts where data is missing


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnreadableFile(f"{width}x{height} is {TOO_MANY_PIXELS}")


def cover(shown: Size, size: Size) -> tuple[Size, int, int]:
    """The smallest size with the aspect of `shown` that covers `size`, and the top and left of the centre crop."""
    scale = max(size[0] / shown[0], size[1] / shown[1])
    height, width = round(shown[0] * scale), round(shown[1] * scale)
    return (height, width), (height - size[0]) // 2, (width - size[1]) // 2


def fit(pixels: np.ndarray, size: Size | None) -> np.ndarray:
    """Resize and crop in one step, so that a very thin picture needs no huge intermediate."""
    rows, columns = pixels.shape[:2]
    if size is None or (rows, columns) == size:
        return pixels
    (height, width), top, left = cover((rows, columns), size)
    right, bottom = left + size[1], top + size[0]
    box = (left * columns / width, top * rows / height, right * columns / width, bottom * rows / height)
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC, box))


def over_white(rgba: np.ndarray) -> np.ndarray:
    alpha = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * alpha + 255 * (255 - alpha) + 127) // 255).astype(np.uint8)


def image_size(source: Source) -> Size:
    """The size as displayed. The image is decoded, so that damage shows before training."""
    with open_image(source) as image:
        size = image.size
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (1, 1))  # decodes at an eighth of the size
            if np.isin(np.asarray(image)[-1, -1], (_JPEG_FILL, 255 - _JPEG_FILL)).all():  # CMYK is stored inverted
                source.seek(0)
                check_jpeg_pixels(closed_jpeg(source.read(), _decode), _decode)
        else:
            image.load()
            size = image.size  # loading turns a TIFF upright
        return size if _orientation(image) >= 5 else size[::-1]


def read_image(source: Source, size: Size | None) -> np.ndarray:
    with open_image(source) as image:
        return fit(upright(image), size)


def decode_image(data: bytes) -> np.ndarray:
    """A picture that is stored inside another file, as RGB."""
    with open_image(io.BytesIO(data)) as image:
        return upright(image)


def upright(image: Image.Image) -> np.ndarray:
    """The current frame as RGB."""
    image.load()
    orientation = _orientation(image)
    pixels = _to_rgb(image)
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


@contextmanager
def open_image(source: Source | IO[bytes]) -> Iterator[Image.Image]:
    # MAX_PIXELS is our limit, and Pillow starts warning below it.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    with explained(UnreadableFile, "the image is damaged", "copy or export it again"):
        try:
            with _open(_mended(source)) as image:
                yield image
        except Image.DecompressionBombError as error:
            raise UnreadableFile(f"the image is {TOO_MANY_PIXELS}") from error
        except UnidentifiedImageError as error:
            raise UnreadableFile("the image is damaged or of a rare kind; export it again as PNG or JPEG") from error


def _mended(source: Source | IO[bytes]) -> IO[bytes]:
    source.seek(0)
    head = source.read(len(PNG))
    source.seek(0)
    if head.startswith(JPEG):
        return io.BytesIO(closed_jpeg(source.read(), _decode))
    return io.BytesIO(plain_png(source.read())) if head == PNG else cast(IO[bytes], source)


def _open(file: IO[bytes]) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    check_pixels(image.height, image.width)
    return image


def _decode(data: bytes) -> bytes:
    return _open(io.BytesIO(data)).tobytes()


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo with broken EXIF data as it is stored
        orientation = image.getexif().get(_EXIF_ORIENTATION, 1)
        if orientation in range(1, 9):
            return int(orientation)
    return 1


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        grey = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
        return grey.round().clip(0, 255).astype(np.uint8)[..., None].repeat(3, axis=2)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"))
    if image.has_transparency_data:
        return over_white(np.asarray(image.convert("RGBA")))
    return np.asarray(image.convert("RGB"))
