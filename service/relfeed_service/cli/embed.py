"""`relfeed embed`, and the options and steps that `relfeed explore` shares with it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from relfeed_service.cli import CommandError
from relfeed_service.server.config import parse_positive_int
from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.file_listing import escape_for_terminal

if TYPE_CHECKING:
    from relfeed_service.tools.images.embedding import DirectoryEmbedding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIRECTORY", help="its subdirectories are the classes"
    )
    parser.add_argument("-o", "--out", type=Path, metavar="FILE", help="output file (default DIRECTORY.npz)")
    add_feature_options(parser)


def run_command(args: argparse.Namespace) -> int:
    import shlex

    from relfeed_service.tools.images import npz_file

    with _translate_image_errors():
        output_path = args.out or npz_file.get_default_path(args.directory)
        npz_file.check_writable(output_path)
        embedding = embed_with_summary(args)
        classes = npz_file.write_embedding(output_path, embedding)
    row_count, column_count = embedding.vectors.shape
    path_text, class_text = escape_for_terminal(str(output_path)), _format_count(len(classes), "class", "es")
    print(f"Wrote {path_text}: {row_count:,} x {column_count} features, {class_text}.")
    if len(classes) == 1:
        print("To compare methods with `relfeed evaluate`, put each class of images in its own subdirectory.")
    else:
        if "." in classes:
            print('Images outside the subdirectories are in the class ".".')
        print(f"Next: relfeed evaluate {shlex.quote(path_text)}")
    return 0


def add_feature_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "By default: facebook/dinov2-small if relfeed[models] is installed, or else descriptors."
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--features",
        choices=("descriptors", "claprid", "bmpm"),
        help="use the descriptors of both papers, or of one",
    )
    group.add_argument("--model", metavar="NAME", help="use a model on Hugging Face or in a local directory")
    parser.add_argument(
        "--jobs", type=parse_positive_int, metavar="N", help="how many cores to use (default: all)"
    )


def embed_with_summary(args: argparse.Namespace) -> DirectoryEmbedding:
    """Embed `args.directory`, and print the features in use, each skipped image and the counts."""
    from relfeed_service.tools.images.embedding import embed_directory
    from relfeed_service.tools.images.extractors import DescriptorExtractor, create_extractor

    if not args.directory.is_dir():
        raise CommandError(f"{args.directory} is not a directory")
    with _translate_image_errors():
        extractor = create_extractor(args.features, args.model)
        print(f"Features: {extractor.description}.", flush=True)
        if isinstance(extractor, DescriptorExtractor) and not args.features:
            print('A model finds far more: in a clone, pip install ".[models]"', flush=True)
        embedding = embed_directory(args.directory, extractor, args.jobs)
    for name, reason in sorted(embedding.skip_reasons.items()):
        print(escape_for_terminal(f"Skipped {name}: {reason}"), file=sys.stderr)
    if not embedding.names:
        raise CommandError(f"{args.directory} contains no readable image")
    image_count, cached_count = len(embedding.names), embedding.cached_count
    summary = _format_count(image_count, "image")
    summary += f": {image_count - cached_count:,} read, {cached_count:,} unchanged."
    if embedding.skip_reasons:
        summary += f" Skipped {len(embedding.skip_reasons):,}."
    if embedding.ignored_count:
        summary += f" Ignored {_format_count(embedding.ignored_count, 'other file')}."
    print(summary, flush=True)
    return embedding


@contextmanager
def _translate_image_errors() -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise CommandError(str(error)) from None


def _format_count(number: int, noun: str, plural_suffix: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural_suffix}"
