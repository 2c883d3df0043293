"""`shard` for image files: decode them once, for several runs of `infer`."""

import os
from typing import Any

from gatewright.flows.options.images import COLOUR_OPTIONS, FOLDERS, ImageShardOptions
from gatewright.flows.progress import Monitor
from gatewright.flows.stages.inference.labelling import find_labels
from gatewright.flows.stages.inference.preprocessing import (
    PRESETS,
    USUAL_CROPS,
    base_recipe,
    picture_input,
    plan_framing,
    preset,
    report_left_out,
    review_traits,
    with_colours,
)
from gatewright.storage.errors import InputError
from gatewright.storage.host import CPU_COUNT
from gatewright.storage.images.framing import Framing, size_text
from gatewright.storage.images.image_set import EncodedSet
from gatewright.storage.images.sources import open_images
from gatewright.storage.images.stored import (
    describe_image_set,
    image_set_output,
    write_image_set,
)
from gatewright.storage.locations import Location
from gatewright.storage.models.loading import load_model
from gatewright.storage.wording import setting

# Pictures of one size, up to this many pixels, are cheap enough to keep whole.
MOST_UNCHANGED_PIXELS = 320 * 320


def shard_images(
    source: Any,
    location: str | os.PathLike[str] | Location,
    options: ImageShardOptions,
    *,
    overwrite: bool = False,
    monitor: Monitor,
) -> dict[str, Any]:
    """Returns what `describe_image_set` does."""
    target = Location(location)
    images = open_images(source, options.image_column)
    if not isinstance(images, EncodedSet):
        raise InputError(f"{images} is already decoded. Give it to `gatewright infer` as it is.")
    with image_set_output(target, images, overwrite):
        pass  # A place that is taken is named before any header is read.
    report_left_out(images, monitor)
    labels = None if options.labels in (None, FOLDERS) else find_labels(images, options.labels)[0]
    given = options.model_dump(exclude_defaults=True).keys()
    size = (
        None
        if given - {"labels", "shard_rows", "image_column", *COLOUR_OPTIONS}
        else images.common_size(MOST_UNCHANGED_PIXELS)
    )
    framing = _framing(options) if size is None else with_colours(Framing(size, size), options)
    if size is None:
        monitor.info(f"Framing: {framing}.")
    else:
        monitor.info(f"The images are all {size_text(size)}, and are stored at that size.")
    stored = monitor.stage(
        "shard",
        lambda: write_image_set(
            images,
            target,
            framing,
            unchanged=size is not None,
            labels=labels,
            shard_rows=options.shard_rows,
            cores=CPU_COUNT,
            overwrite=overwrite,
            progress=monitor.progress,
        ),
    )
    review_traits(stored.traits, images, monitor)
    if stored.errors:
        monitor.warn(
            f"{len(stored.errors):,} of {images.count:,} images could not be used, "
            f"{images.first_failure(stored.errors)}. They will get error rows."
        )
    return describe_image_set(target)


def _framing(options: ImageShardOptions) -> Framing:
    """Without a model, ImageNet's usual recipe fills in what the options leave open."""
    if options.model is None:
        channels, size = 3, options.input_size or (USUAL_CROPS[0], USUAL_CROPS[0])
        own = None
    else:
        model = load_model(options.model, size=options.input_size)
        (channels, size), own = picture_input(model), model.preprocessing
        if own is None and not (options.preprocess or options.resize):
            raise InputError(
                f"{model.source} does not say how pictures are prepared for it. "
                f"Pass {PRESETS}, or {setting('resize')}."
            )
    base = base_recipe(own, options, size) or preset("imagenet", size)
    return plan_framing(base, options, channels, size)
