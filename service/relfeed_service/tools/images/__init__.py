"""Feature vectors for a directory of images."""


class ImageError(Exception):
    """An image, directory, model or output file is unusable. The message names the cause."""
