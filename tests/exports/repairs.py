"""Runs the commands that a refusal prints."""

import re
import shlex
from unittest import mock

import pytest

from hachimi_ray.cli import main
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from tests.stores import encode_here


def refusal(match, *arguments, **keywords):
    """The commands in the message with which this export is refused."""
    with pytest.raises(InputError, match=match) as error:
        export(*arguments, **keywords)
    return re.findall("`(hachimi [^`]+)`", str(error.value))


def run(command):
    with mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here()), pytest.raises(SystemExit) as exit:
        main(shlex.split(command)[1:])
    assert not exit.value.code
