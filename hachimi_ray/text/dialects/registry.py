"""The table of dialects."""

from hachimi_ray.errors import InputError
from hachimi_ray.text.dialects.a1111 import A1111, A1111_NO_NORM
from hachimi_ray.text.dialects.comfyui import COMFYUI
from hachimi_ray.text.dialects.dialect import PLAIN, Dialect
from hachimi_ray.text.dialects.kohya import KOHYA

DIALECTS = (PLAIN, KOHYA, COMFYUI, A1111, A1111_NO_NORM)
_BY_NAME = {dialect.name: dialect for dialect in DIALECTS}


def dialect_named(name: str | None) -> Dialect:
    """The dialect with this name, where None means plain."""
    if name is None:
        return PLAIN
    if name not in _BY_NAME:
        raise InputError(f"This release does not know the dialect {name!r}. It has: {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
