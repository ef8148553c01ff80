"""The plain dialect, which is diffusers': every character of a prompt is text."""

from hachimi_ray.text.dialects.dialect import Dialect
from hachimi_ray.text.syntax import weighting_notice

PLAIN = Dialect("plain", weighting_notice)
