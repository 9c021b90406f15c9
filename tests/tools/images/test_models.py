"""torch is imported inside the tests, because importing it would slow down test collection."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_sample_images

from relfeed_service.cli import main
from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.extractors import create_extractor
from tests.tools.images.samples import make_noise_image, save_image

TINY_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def save_tiny_model(architecture):
    """Save a model with random weights in the directory "model"."""
    import transformers

    network = {
        "classifier": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_CONFIG)),
        "convolutional": lambda: transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        ),
        "two towers": lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TINY_CONFIG, vision_config=TINY_CONFIG, projection_dim=8)
        ),
        "text": lambda: transformers.BertModel(transformers.BertConfig(**TINY_CONFIG)),
    }[architecture]()
    network.save_pretrained("model")
    Path("model/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')


def test_default_model_greyscale_copy_is_similar_to_original(tmp_path, capsys):
    for name, pixels in zip(["temple", "flower"], load_sample_images().images, strict=True):
        save_image(Image.fromarray(pixels), tmp_path / f"photos/{name}/colour.jpg")
        save_image(Image.fromarray(pixels[:, ::-1]).convert("L"), tmp_path / f"photos/{name}/grey.jpg")
    assert main(["embed", "photos", "--jobs", "2"]) == 0
    assert "Features: embeddings from facebook/dinov2-small" in capsys.readouterr().out
    data = np.load("photos.npz")
    assert (data["metric"], data["features"].shape) == ("cosine", (4, 384))
    is_similar = np.corrcoef(data["features"]) > 0.5
    assert (is_similar == (data["labels"] == data["labels"][:, None])).all()


@pytest.mark.parametrize("architecture", ["classifier", "convolutional", "two towers"])
def test_local_model_cache_key_changes_only_with_weights(architecture):
    save_tiny_model(architecture)
    images = [make_noise_image(0), make_noise_image(1, (1, 400))]
    first, second = create_extractor(model_name="model"), create_extractor(model_name="model")
    assert first.extract_features(images).shape == (2, 8)
    assert_allclose(first.extract_features(images), second.extract_features(images))
    assert first.cache_key == second.cache_key
    save_tiny_model(architecture)
    assert create_extractor(model_name="model").cache_key != first.cache_key


def test_create_extractor_text_model_or_missing_weights_raises():
    save_tiny_model("text")
    with pytest.raises(ImageError, match="cannot use model as an image model"):
        create_extractor(model_name="model")
    save_tiny_model("classifier")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(ImageError, match="no weights for"):
        create_extractor(model_name="model")


def test_create_extractor_custom_model_code_is_not_executed(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    save_tiny_model("classifier")
    custom_config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    Path("model/config.json").write_text(json.dumps(custom_config))
    Path("model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ImageError, match="custom code"):
        create_extractor(model_name="model")
    assert not (tmp_path / "ran").exists()
