"""Opens whatever a user names as a model."""

import os
import re
from pathlib import Path

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.models.model import Model

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".onnx", ".safetensors", ".json", ".pt", ".pth", ".bin", ".h5", ".pb", ".zarr")


def load_model(
    spec: str | os.PathLike[str] | Location, *, size: tuple[int, int] | None = None
) -> Model:
    """Loads an ONNX file, a folder in Hugging Face's layout, or a Hugging Face id.

    `size` is the input's (height, width), for a model that can take several.
    """
    if size is not None and min(size) < 1:
        raise InputError(f"The image size {size[0]} x {size[1]} must be positive.")
    model = _load(Location(spec), str(spec), size, may_be_id=isinstance(spec, str))
    shape = model.image_shape
    if size is not None and (shape is None or shape[1:] != size):
        raise InputError(
            f"{spec} has an input fixed at {' x '.join(map(str, model.network.input_shape))}, "
            f"so it cannot take {size[0]} x {size[1]}. Leave the size out."
        )
    return model


def _load(location: Location, source: str, size: tuple[int, int] | None, may_be_id: bool) -> Model:
    # Each kind of model needs libraries that are slow to import.
    if location.exists() and not location.is_folder() and location.suffix != ".safetensors":
        from gatewright.storage.models.onnx_import.files import load_onnx

        return load_onnx(location, source, size)

    from gatewright.storage.models import hub

    if location.exists():
        if location.is_folder() and (location / hub.CONFIG).exists():
            return hub.load_folder(location, source, size)
        raise InputError(
            f"{source} is not a model. Name an ONNX file, "
            f"or a folder that holds {hub.CONFIG} and model.safetensors."
        )
    if may_be_id and _HUB_ID.fullmatch(source) and Path(source).suffix.lower() not in _FILE_ENDINGS:
        return hub.load_from_hub(source, size)
    raise InputError(
        f"{source} does not exist. Name an ONNX file, a model's folder, "
        "or a Hugging Face id such as microsoft/resnet-50."
    )
