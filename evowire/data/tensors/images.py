"""Read a directory of images that has one subdirectory per class."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from evowire.data.layouts import TensorLayout
from evowire.data.schema import Schema
from evowire.data.tensors.array_dataset import ArrayDataset, check_array_size
from evowire.errors import InputError

MAX_IMAGE_SIDE = 64  # In pixels. Larger images take too long to train on a CPU.
_IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
)
SPLIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation)(ing)?(?![a-z])", re.IGNORECASE
)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def read_images(path: Path, reference_schema: Schema | None) -> ArrayDataset:
    """Return the images in `path`, which is a directory or a single file.

    Images are converted to the size and bit depth of `reference_schema`. Without one, they get the
    most frequent size, scaled down to at most `MAX_IMAGE_SIDE`.
    """
    root = path if path.is_dir() else path.parent
    relative_paths = _list_images(path, root)
    if not relative_paths:
        raise InputError(f"{path} is a directory without tables, images or graphs in TU format.")
    has_split_directories = all(
        len(parts) > 1 and SPLIT_NAME_PATTERN.search(parts[0]) for parts in relative_paths
    )
    holdout_count = 0
    class_depth = 0  # This is the index of the class directory in a path's parts.
    if has_split_directories:
        train_paths = [parts for parts in relative_paths if "test" not in parts[0].lower()]
        holdout_paths = [parts for parts in relative_paths if "test" in parts[0].lower()]
        relative_paths = train_paths + holdout_paths
        holdout_count = len(holdout_paths)
        class_depth = 1
    labels = [parts[class_depth] for parts in relative_paths if len(parts) > class_depth + 1]
    files = [root.joinpath(*parts) for parts in relative_paths]
    is_training = reference_schema is None
    if is_training and 0 < len(labels) < len(files):
        unlabelled_parts = next(parts for parts in relative_paths if len(parts) <= class_depth + 1)
        raise InputError(
            f"{root.joinpath(*unlabelled_parts)} is in no class directory. Move it into one, or "
            "remove it."
        )

    if reference_schema:
        assert isinstance(reference_schema.layout, TensorLayout)
        shape = (*reference_schema.axes, len(reference_schema.columns))
        high_bit_depth = reference_schema.layout.has_high_bit_depth
    else:
        shape, high_bit_depth = _infer_image_format(files[: len(files) - holdout_count] or files)
    check_array_size(len(files), *shape)
    x = np.stack([_read_pixels(file, shape, high_bit_depth) for file in files])
    if is_training and (x == x[..., :1]).all():
        x = x[..., :1].copy()  # Greyscale images are often saved as RGB.

    height, width, _ = shape
    notes = [f"Images of another size are scaled to {height} × {width}."]
    if any(len(parts) > class_depth + 2 for parts in relative_paths):
        notes.append("The top-level directories are the classes; their subdirectories are merged.")
    return ArrayDataset(
        x,
        np.array(labels) if len(labels) == len(files) else None,
        holdout_count=holdout_count,
        layout="image",
        has_high_bit_depth=high_bit_depth,
        file_names=tuple("/".join(parts) for parts in relative_paths),
        notes=tuple(notes),
    )


def _list_images(path: Path, root: Path) -> list[tuple[str, ...]]:
    """Return the sorted path components, relative to `root`, of the non-hidden images in `path`."""
    relative_paths = []
    for file in path.rglob("*") if path.is_dir() else [path]:
        if is_image(file):
            parts = file.relative_to(root).parts
            if not any(part.startswith((".", "__MACOSX")) for part in parts):
                relative_paths.append(parts)
    return sorted(relative_paths)


@contextmanager
def _open_image(file: Path) -> Iterator[Any]:
    """Open `file` with Pillow, and convert decoding errors in the block to an InputError."""
    try:
        with Image.open(file) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {file}: {error}. Remove or replace it.") from None


def _has_high_bit_depth(image: Any) -> bool:
    """Return whether `image` is greyscale with 12- to 32-bit integer pixels or float pixels."""
    return bool(image.mode[0] in "IF")


def _infer_image_format(files: list[Path]) -> tuple[tuple[int, ...], bool]:
    """Return (height, width, channels) for `files`, and whether most have a high bit depth.

    The size is the most frequent in a sample of up to 50 files, limited to `MAX_IMAGE_SIDE`.
    """
    size_counts = Counter[tuple[int, int]]()
    high_depth_count = 0
    sample_files = files[:: len(files) // 50 + 1]
    for file in sample_files:
        with _open_image(file) as image:
            size_counts[ImageOps.exif_transpose(image).size] += 1
            if _has_high_bit_depth(image):
                high_depth_count += 1
    (width, height), _ = size_counts.most_common(1)[0]
    scale = min(1.0, MAX_IMAGE_SIDE / max(width, height))
    high_bit_depth = 2 * high_depth_count > len(sample_files)
    scaled_sides = (max(round(side * scale), 1) for side in (height, width))
    return (*scaled_sides, 1 if high_bit_depth else 3), high_bit_depth


def _read_pixels(file: Path, shape: tuple[int, ...], high_bit_depth: bool) -> np.ndarray:
    """Return the pixels of `file`, resized to `shape`, which is (height, width, channels).

    The EXIF orientation is applied, and transparency is composited on white. With
    `high_bit_depth`, pixels are the file's values as float32. 8-bit and 16-bit images are rescaled
    to each other's range.
    """
    height, width, channel_count = shape
    with _open_image(file) as source_image:
        # Draft mode decodes a large JPEG at a fraction of its size.
        source_image.draft(None, (2 * max(shape),) * 2)
        image = ImageOps.exif_transpose(source_image)
        if _has_high_bit_depth(image):
            values = np.asarray(image, np.float32)
            if np.isinf(values).any():
                raise ValueError("it has an infinite pixel")
            if not high_bit_depth and (
                image.mode == "F" or values.min() < 0 or values.max() >= 2**16
            ):
                raise InputError(
                    f"{file} has 32-bit or float pixels, and the other images have 8 bits. Save "
                    "them all with the same bit depth."
                )
            image = Image.fromarray(values if high_bit_depth else (values // 256).astype(np.uint8))
        elif image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        if not high_bit_depth:
            image = image.convert("L" if channel_count == 1 else "RGB")
        elif image.mode != "F":
            image = Image.fromarray(np.asarray(image.convert("L"), np.float32) * 257)
        return np.asarray(image.resize((width, height))).reshape(height, width, -1)
