"""The one decoder that training, testing and prediction share."""

from cudacnn.data.decode.formats import decode, from_pillow
from cudacnn.data.decode.memory import OutOfMemory
from cudacnn.data.decode.photo import Photo, on_white

__all__ = ["OutOfMemory", "Photo", "decode", "from_pillow", "on_white"]
