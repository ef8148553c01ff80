"""Warnings about a checkpoint. Each is shown once, although a run opens the checkpoint several times."""

import functools
import logging


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)
