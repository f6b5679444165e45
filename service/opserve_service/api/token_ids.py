"""A text model looks its ids up with `gather`, which would count a negative one from the end of the table."""

from collections.abc import Mapping

import numpy as np

from opserve.errors import Invalid


def refuse_negative_ids(feeds: Mapping[str, object]) -> None:
    """Padding may hold anything. Positions need no check, as a text model counts them itself."""
    for name in ("input_ids", "token_type_ids"):
        ids, mask = feeds.get(name), feeds.get("attention_mask")
        if not isinstance(ids, np.ndarray) or ids.min(initial=0) >= 0:
            continue
        is_real = mask != 0 if isinstance(mask, np.ndarray) and mask.shape == ids.shape else True
        if (wrong := (ids < 0) & is_real).any():
            place = [int(index) for index in np.unravel_index(wrong.argmax(), ids.shape)]
            raise Invalid(f"an id must be 0 or more, but {name}{place} is {ids[*place]}", f"inputs.{name}")
