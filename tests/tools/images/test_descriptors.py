import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

from relfeed_service.tools.images import descriptors
from relfeed_service.tools.images.extractors import DescriptorExtractor
from tests.tools.images.samples import make_noise_image

Y, X = np.mgrid[:65, :65]


def apply_descriptor(descriptor, pixels):
    return descriptor(descriptors.ImageBatch([Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")]))[
        0
    ]


def make_dense_list(size, values):
    return [values.get(index, 0) for index in range(size)]


def make_constant_image(colour):
    return np.full((8, 8, 3), colour)


@pytest.mark.parametrize(
    ("colour", "hue", "saturation", "value"),
    [
        ((0, 0, 0), 0, 0, 0),
        ((255, 255, 255), 0, 0, 3),
        ((255, 0, 0), 0, 3, 3),
        ((0, 100, 0), 1, 3, 1),
        ((100, 100, 160), 2, 1, 2),
        ((255, 0, 255), 3, 3, 3),
    ],
)
def test_joint_histogram_constant_colour_fills_one_cell(colour, hue, saturation, value):
    expected = make_dense_list(64, {16 * hue + 4 * saturation + value: 1})
    assert_allclose(
        apply_descriptor(descriptors.compute_joint_histogram, make_constant_image(colour)), expected
    )


def test_histograms_two_colours_hold_pixel_fractions():
    pixels = make_constant_image((255, 0, 0))
    pixels[:2] = (0, 0, 140)  # a hue of 240°
    assert_allclose(
        apply_descriptor(descriptors.compute_joint_histogram, pixels),
        make_dense_list(64, {15: 0.75, 46: 0.25}),
    )
    expected = make_dense_list(30, {0: 0.75, 6: 0.25, 19: 1, 25: 0.25, 29: 0.75})
    assert_allclose(apply_descriptor(descriptors.compute_channel_histograms, pixels), expected, rtol=1e-6)


@pytest.mark.parametrize("sector", range(15))
def test_edge_directions_straight_edge_fills_its_bin(sector):
    angle = np.radians(24 * sector)
    distance = (X - 32.3) * np.cos(angle) + (Y - 32.3) * np.sin(angle)
    fractions = apply_descriptor(descriptors.compute_edge_directions, 127 + 127 * np.tanh(distance / 2))
    assert fractions[sector] > 0.95
    assert fractions.sum() == pytest.approx(1)


def test_edge_directions_bar_has_opposite_edges_and_constant_image_none():
    bar = 255 * (abs(Y - 32) < 10)
    expected = make_dense_list(15, {4: 0.5, 11: 0.5})  # 90° and 270°
    assert_allclose(apply_descriptor(descriptors.compute_edge_directions, bar), expected)
    assert not apply_descriptor(descriptors.compute_edge_directions, make_constant_image(99)).any()


def test_texture_moments_constant_colour_equal_that_colour():
    moments = apply_descriptor(
        descriptors.compute_colour_texture_moments, make_constant_image((0, 102, 102))
    ).reshape(8, 4, 2)
    assert_allclose(moments[0, :, 0], [0.4, 0, 0.4, 0.4], atol=1e-6)  # cyan lies opposite red
    assert_allclose(moments[0, :, 1], 0, atol=1e-6)
    assert_allclose(moments[1:], 0, atol=1e-6)


def test_texture_moments_stripes_match_closed_form():
    """The ring around a black pixel holds six white ones, and around a white pixel two."""
    moments = apply_descriptor(descriptors.compute_colour_texture_moments, 255 * (X % 2)[:, :64]).reshape(
        8, 4, 2
    )
    expected = np.zeros((8, 2))
    expected[0], expected[2], expected[4] = (0.5, 0.25), (0.25, 0), (0.25, 0)
    assert_allclose(moments[:, 3], expected, atol=1e-6)
    assert_allclose(moments[:, :3], 0, atol=1e-6)


def test_texture_moments_noise_match_fourier_transform():
    grey = np.asarray(make_noise_image(0).convert("L"))
    padded = np.pad(grey / 255, 1, "reflect")
    steps = [(1, 2), (0, 2), (0, 1), (0, 0), (1, 0), (2, 0), (2, 1), (2, 2)]
    spectrum = np.fft.rfft([padded[row:, column:][:16, :24] for row, column in steps], axis=0) / 8
    sizes = abs(np.concatenate([spectrum.real, spectrum.imag[1:4]])).reshape(8, -1)
    moments = apply_descriptor(descriptors.compute_colour_texture_moments, grey).reshape(8, 4, 2)
    assert_allclose(moments[:, 3], np.c_[sizes.mean(axis=1), sizes.std(axis=1)], atol=1e-6)


@pytest.mark.parametrize("scale", range(2))
@pytest.mark.parametrize("orientation", range(4))
def test_gabor_texture_wave_maximizes_matching_filter(scale, orientation):
    angle = np.radians(45 * orientation)
    wave = np.cos((X * np.cos(angle) + Y * np.sin(angle)) * 2 * np.pi / (4 << scale))
    means = apply_descriptor(descriptors.compute_gabor_texture, 127.5 + 127.5 * wave).reshape(2, 4, 2)[..., 0]
    assert means.argmax() == 4 * scale + orientation
    # Half the amplitude of 0.5. Halving the image first damps the longer wave by cos(pi / 8) ** 4.
    assert means.max() == pytest.approx(0.25 * (1, 0.73)[scale], rel=0.12)


def test_gabor_texture_constant_image_is_zero():
    assert_allclose(
        apply_descriptor(descriptors.compute_gabor_texture, make_constant_image(200)), np.zeros(16), atol=1e-6
    )


@pytest.mark.parametrize(("name", "length"), [("claprid", 128), ("bmpm", 61), ("descriptors", 189)])
def test_descriptor_set_length_matches_paper(name, length):
    assert DescriptorExtractor(name).extract_features([make_noise_image(0)]).shape == (1, length)


@given(st.lists(st.sampled_from([(1, 1), (1, 9), (9, 2), (20, 20), (96, 50)]), min_size=1, max_size=12))
def test_extract_features_any_batch_equals_single_image(sizes):
    extractor = DescriptorExtractor("descriptors")
    images = [make_noise_image(seed, size) for seed, size in enumerate(sizes + sizes[:1] * 33)]
    batch_features = extractor.extract_features(images)
    assert np.isfinite(batch_features).all()
    assert_allclose(batch_features, [extractor.extract_features([image])[0] for image in images], atol=1e-5)
