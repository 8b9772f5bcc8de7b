from qbisect.samples.images import image_size as picture_size
from qbisect.samples.images import letterbox_frame

__all__ = ["letterbox_frame", "picture_size"]
