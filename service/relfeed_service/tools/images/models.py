"""Embeddings from a pretrained vision model."""

import textwrap
import zlib
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from PIL import Image

from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.descriptors import FloatArray


class ModelExtractor:
    """A model named on Hugging Face, or in a local directory. Its custom code is never executed."""

    metric, needs_standardization, releases_gil = "cosine", False, True

    def __init__(self, name: str, input_side: int | None = None) -> None:
        """`input_side` overrides the model's input size in pixels, for models that accept any size."""
        transformers.logging.set_verbosity_error()
        torch.set_num_threads(1)  # each thread has its own batch, which is faster than sharing one
        self.description = f"embeddings from {name}" + (f" at {input_side} pixels" if input_side else "")
        self.max_side, self._square_side = (2 * input_side, input_side) if input_side else (448, 448)
        self._resize_options = {"do_resize": False, "do_center_crop": False} if input_side else {}
        try:
            self._network, loading_info = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, weights_only=True, dtype="float32", output_loading_info=True
            )
            self._processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            # Missing weights are initialized randomly. A classifier often lacks only the pooler's.
            self._missing_keys = sorted(loading_info["missing_keys"])
            if required_keys := [key for key in self._missing_keys if not key.startswith("pooler.")]:
                raise ValueError(f"it has no weights for {required_keys[0]}")
            self.extract_features([Image.new("RGB", (1, 1))])
        except Exception as error:  # transformers raises many exception types
            cause = textwrap.shorten(str(error), 300)
            raise ImageError(
                f"cannot use {name} as an image model: {cause}\n`--features descriptors` needs no model."
            ) from None
        self.cache_key = f"{self._compute_checksum():x} {input_side} {self._processor.to_json_string()}"

    def extract_features(self, images: Sequence[Image.Image]) -> FloatArray:
        # Resize to a square first: the processor's centre crop would cut off the ends of a long image.
        squares = [image.resize((self._square_side,) * 2, Image.Resampling.BICUBIC) for image in images]
        inputs = self._processor(images=squares, return_tensors="pt", **self._resize_options)
        with torch.inference_mode():
            output = getattr(self._network, "get_image_features", self._network)(**inputs)
        pooled = output.last_hidden_state[:, 0] if self._missing_keys else output.pooler_output
        return np.array(pooled.flatten(1).numpy(), np.float32)

    def _compute_checksum(self) -> int:
        checksum = 0
        for key, weights in self._network.state_dict().items():
            if key not in self._missing_keys:
                checksum = zlib.crc32(weights.contiguous().numpy(), checksum)
        return checksum
