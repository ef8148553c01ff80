"""The errors and warnings that users see. Each error's message names the cause and the fix."""

import functools
import logging


class HachimiError(Exception):
    """A failure that is reported as one message, without a traceback."""

    exit_status = 1


class InputError(HachimiError, ValueError):
    """Bad input or usage."""

    exit_status = 2


class PromptError(InputError):
    """A prompt that its dialect can't encode. `problem` completes the sentence "The prompt ...", and gives the fix."""

    def __init__(self, prompt: str, problem: str) -> None:
        super().__init__(prompt, problem)
        self.prompt, self.problem = prompt, problem

    def __str__(self) -> str:
        return f"The prompt {self.prompt[:80]!r}{'...' if self.prompt[80:] else ''} {self.problem}."


class WeightError(InputError):
    """A prompt weight that makes an embedding overflow, which shows only once the prompt is encoded."""


class CheckpointError(InputError):
    """A checkpoint, tokenizer or adapter that can't be used."""


class StoreError(InputError):
    """A store that does not exist, is locked by another run, or is not compatible with this run."""


class ChangedInputError(StoreError):
    """An input that has changed since a store read it, in a run that keeps the store's rows."""

    name = ""  # of the input


class OverwriteError(InputError):
    """Files that an export may replace only with --overwrite."""


class DamageError(HachimiError):
    """A file of a store is missing, incomplete or corrupted."""


@functools.cache
def warn_once(message: str) -> None:
    """For a warning about a checkpoint, which a run opens several times."""
    logging.getLogger(__name__).warning("%s", message)
