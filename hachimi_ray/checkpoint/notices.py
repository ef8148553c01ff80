"""Warnings about a checkpoint, which a run opens more than once."""

import functools
import logging


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)
