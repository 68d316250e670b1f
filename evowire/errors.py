"""Exceptions and warnings whose messages are shown to users."""

import os
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

_MAX_LISTED_NAMES = 30


class EvoWireError(Exception):
    """A run cannot continue. The command line prints the message and exits with status 1."""


class InputError(EvoWireError, ValueError):
    """Invalid data or settings. The message names the cause and the fix. The exit status is 2."""


class EvoWireWarning(UserWarning):
    """A possible problem with the data or the results. The command line prints it as one line."""


def emit_warning(message: str) -> None:
    """Issue `message` as an EvoWireWarning, attributed to the first caller outside evowire."""
    package_prefix = f"{Path(__file__).parent}{os.sep}"
    warnings.warn(message, EvoWireWarning, skip_file_prefixes=(package_prefix,))


def build_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match.

    `category` is the noun that the message uses for `name`, such as "activation".
    """
    choices = list(valid_names)
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    prefix = f"There is no {category} {name!r}."
    if matches := get_close_matches(name.casefold(), choices_by_casefold, n=1):
        return InputError(f"{prefix} Did you mean {choices_by_casefold[matches[0]]!r}?")
    suffix = ", ..." if len(choices) > _MAX_LISTED_NAMES else "."
    return InputError(f"{prefix} Choose from: {', '.join(choices[:_MAX_LISTED_NAMES])}{suffix}")


def import_optional_module(module_name: str, extra_name: str) -> Any:
    """Import and return the module `module_name`.

    On ImportError, raise InputError with the pip command that installs the extra `extra_name`.
    """
    try:
        return import_module(module_name)
    except ImportError:
        raise InputError(
            f"This needs the package {module_name.split('.')[0]}. "
            f"In evowire's source directory, run: pip install '.[{extra_name}]'"
        ) from None
