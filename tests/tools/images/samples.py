"""Sample images for the tests."""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def make_noise_image(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_noise_images(directory, *names):
    """Write a different PNG image under each of `names`."""
    for seed, name in enumerate(names):
        save_image(make_noise_image(seed), directory / name, format="PNG")
    return directory


def write_digit_images(directory, classes, images_per_class):
    """Write handwritten digits, with a subdirectory for each of `classes`."""
    digits = load_digits()
    for digit in classes:
        for index, pixels in enumerate(digits.images[digits.target == digit][:images_per_class]):
            image = Image.fromarray((255 - pixels * 15).astype(np.uint8)).resize((32, 32))
            save_image(image, directory / str(digit) / f"{index}.png")
    return directory
