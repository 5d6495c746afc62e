"""Images from data URLs. No other URL is fetched, and no path is opened."""

import base64
import io
import re
from collections.abc import Sequence

from PIL import Image

from qruntime._conversion.media import upright_rgb

MAX_IMAGES = 16
MAX_PIXELS = 50_000_000
"""Of all the images of a request."""
MAX_ASPECT_RATIO = 100
"""A processor may enlarge the shorter side to hundreds of pixels, and a thin line would then fill the memory."""
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def decode_images(urls: Sequence[str]) -> list[Image.Image]:
    if len(urls) > MAX_IMAGES:
        raise ValueError(f"a request may hold at most {MAX_IMAGES} images")
    images, pixels = [], 0
    for url in urls:
        if not (header := _DATA_URL.match(url)):
            raise ValueError("an image must be a base64 data URL; the server fetches no URL and opens no file")
        try:
            with Image.open(io.BytesIO(base64.b64decode(url[header.end() :])), formats=_FORMATS) as image:
                if (pixels := pixels + image.width * image.height) > MAX_PIXELS:
                    raise Image.DecompressionBombError
                images.append(upright_rgb(image))
        except Image.DecompressionBombError:
            raise ValueError(f"the images of a request may have at most {MAX_PIXELS:,} pixels") from None
        except (EOFError, OSError, SyntaxError, ValueError):
            raise ValueError(f"an image is damaged, or is none of {', '.join(_FORMATS)}") from None
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side of an image may be at most {MAX_ASPECT_RATIO} times as long as the other")
    return images
