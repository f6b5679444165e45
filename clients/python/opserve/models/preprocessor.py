"""A folder's image processor: what the server does to an image, and what the graph then does to its pixels."""

from posixpath import join
from typing import Any, get_args

import numpy as np

from ..errors import Invalid
from ..text import Filter
from .folder import Folder
from .settings import Settings, unsupported

_FILTERS: tuple[Filter, ...] = get_args(Filter)
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CROPPING = {
    "resample": 3,
    "do_center_crop": True,
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# By class, for what its file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2, **_HALVES},
    "DeiT": {"resample": 3, "size": 256, "do_center_crop": True, **_HALVES},
    "Bit": _CROPPING,
    "CLIP": _CROPPING,
    "Siglip": {"resample": 3, "size": [224, 224], "default_to_square": False, **_HALVES},
}
_USUAL_SIDE = 224


class Preprocessor:
    def __init__(self, folder: Folder, directory: str, usual_class: str) -> None:
        config = self._config = _read(folder, directory, usual_class)
        config.expect(do_pad=False, use_square_size=False)
        number = config.size("resample", least=0)
        if number >= len(_FILTERS):
            raise unsupported(f"{config.shown('resample')} in {config.where}")
        size = self._sides("size", config.get("default_to_square", True)) if config.get("do_resize", True) else []
        self.size, self.filter = size, _FILTERS[number]
        shape = self._sides("crop_size", True) if config.get("do_center_crop", False) else size
        if len(shape) != 2:
            raise unsupported(f"An image processor that does not give every image one size ({config.where})")
        self.height, self.width = shape

        # Each channel of a pixel is multiplied by `scale`, and then has `offset` added.
        mean, deviation = np.zeros(3), np.ones(3)
        if config.get("do_normalize", True):
            mean, deviation = self._by_channel("image_mean"), self._by_channel("image_std")
        if not deviation.all():
            raise Invalid(f'"image_std" in {config.where} must not be 0')
        factor = config.number("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        self.scale, self.offset = (factor / deviation).astype(np.float32), (-mean / deviation).astype(np.float32)

    def _sides(self, key: str, is_square: bool) -> list[int]:
        """A height and a width, or the shorter side. Early files give a list, or one number for either."""
        config = self._config
        if not isinstance(config.data.get(key), dict):
            given = config.items(key, int) or [_USUAL_SIDE]
            if len(given) > 2 or min(given) < 1:
                raise Invalid(f"{config.shown(key)} in {config.where} is not a size")
            return given * 2 if is_square and len(given) == 1 else given
        stated = config.section(key)
        names = ["shortest_edge"] if "shortest_edge" in stated else ["height", "width"]
        stated.expect(**dict.fromkeys(stated.data.keys() - names))
        return list(map(stated.size, names))

    def _by_channel(self, key: str) -> np.ndarray[Any, Any]:
        if len(values := self._config.items(key, float)) not in (1, 3):
            raise Invalid(f'"{key}" in {self._config.where} must be one number, or three')
        return np.broadcast_to(values, 3)


def _read(folder: Folder, directory: str, usual_class: str) -> Settings:
    """transformers 5 keeps it with the tokenizer's processor, if there is one."""
    config = folder.settings(join(directory, "processor_config.json")).section("image_processor")
    if not config.data:
        name = join(directory, "preprocessor_config.json")
        config = Settings(folder.json(name), folder.title(name))
    if "AutoImageProcessor" in config.section("auto_map"):
        raise unsupported(f'An image processor with code of its own ("auto_map" in {config.where})')
    key = "image_processor_type" if "image_processor_type" in config else "feature_extractor_type"
    named = config.get(key, usual_class).partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    return Settings(_DEFAULTS[config.one_of(key, named, _DEFAULTS)], config.where) | config
