"""The errors that users see. Each message names the cause and the fix."""


class HachimiError(Exception):
    """A failure that is reported as one message, without a traceback."""

    exit_status = 1


class InputError(HachimiError, ValueError):
    """Bad input or usage."""

    exit_status = 2


class CheckpointError(InputError):
    """A checkpoint, tokenizer or adapter that can't be used."""


class StoreError(InputError):
    """A store that does not exist, is locked by another run, or is not compatible with this run."""


class DamageError(HachimiError):
    """A file of a store is missing, incomplete or corrupted."""
