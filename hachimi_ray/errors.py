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
    """A store that is absent, busy, or not the one that this run may write to."""


class DamageError(HachimiError):
    """A store's file is missing, cut short or changed."""
