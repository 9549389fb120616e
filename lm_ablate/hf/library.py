"""The optional transformers package."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lm_ablate.errors import missing_extra


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The package, without its progress bars and reports: we check for what they warn of."""
    try:
        import transformers
    except ImportError as error:
        raise missing_extra("A Hugging Face model", "hf") from error
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
