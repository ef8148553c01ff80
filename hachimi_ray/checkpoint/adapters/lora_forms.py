"""The arithmetic of LoRA, LoHa, LoKr, plain differences and DoRA, on tensors that are named by their role."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from hachimi_ray.checkpoint.configs import Shape

if TYPE_CHECKING:
    from torch import Tensor

_NORM_FLOOR = 1e-12  # keeps a row of zeros finite


class Form(NamedTuple):
    """How tensors make the change to a weight. Each term is one tensor, or the product of two low-rank factors."""

    name: str
    terms: tuple[tuple[str, ...], ...]

    @property
    def roles(self) -> list[str]:
        return [role for term in self.terms for role in term]

    def shape(self, shapes: Mapping[str, Shape]) -> Shape | None:
        """The shape of the change, or None if the tensors do not fit together."""
        if self == DIFF:
            return shapes["diff"]
        if any(len(shapes[role]) != 2 or 0 in shapes[role] for role in self.roles):
            return None
        if any(len(term) == 2 and shapes[term[0]][1] != shapes[term[1]][0] for term in self.terms):
            return None
        terms = [(shapes[term[0]][0], shapes[term[-1]][1]) for term in self.terms]
        if self.name == "LoKr":
            return tuple(map(math.prod, zip(*terms, strict=True)))
        return terms[0] if terms[0] == terms[-1] else None

    def rank(self, shapes: Mapping[str, Shape]) -> int | None:
        """What alpha is divided by. A form without low-rank factors has no rank, and ignores alpha."""
        return next((shapes[term[1]][0] for term in reversed(self.terms) if len(term) == 2), None)

    def change(self, tensors: Mapping[str, "Tensor"]) -> "Tensor":
        first, *others = (tensors[a] @ tensors[b[0]] if b else tensors[a] for a, *b in self.terms)
        if not others:
            return first
        return first.kron(others[0]) if self.name == "LoKr" else first.mul_(others[0])


LORA = Form("LoRA", (("up", "down"),))
DIFF = Form("difference", (("diff",),))
FORMS = (
    LORA,
    DIFF,
    Form("LoHa", (("hada_w1_a", "hada_w1_b"), ("hada_w2_a", "hada_w2_b"))),
    *(
        Form("LoKr", (first, second))
        for first in (("lokr_w1",), ("lokr_w1_a", "lokr_w1_b"))
        for second in (("lokr_w2",), ("lokr_w2_a", "lokr_w2_b"))
    ),
)


@functools.cache
def form_with(*roles: str) -> Form | None:
    """The first form that has all of these roles. Any form may come with an alpha and with DoRA's magnitude."""
    return next((form for form in FORMS if set(roles) <= {*form.roles, "alpha", "magnitude"}), None)


def magnitude_shapes(weight: Shape) -> list[Shape]:
    """DoRA has one magnitude per output (PEFT's shape, then LyCORIS's) or one per input."""
    return [(weight[0],), (weight[0], 1), (1, weight[1])] if len(weight) == 2 else []


def apply(weight: "Tensor", form: Form, tensors: Mapping[str, "Tensor"], factor: float, scale: float) -> None:
    """Turn the fp32 weight W into W + scale (W' - W), in place, where W' is the adapted weight."""
    if (magnitude := tensors.get("magnitude")) is not None:
        magnitude = magnitude.view(len(magnitude), -1)
        adapted = weight.add(form.change(tensors), alpha=factor)
        norms = adapted.norm(dim=1 if magnitude.shape[1] == 1 else 0, keepdim=True).clamp_(min=_NORM_FLOOR)
        weight.lerp_(adapted.mul_(magnitude / norms), scale)
    elif form == LORA:
        weight.addmm_(tensors["up"], tensors["down"], alpha=scale * factor)
    else:
        weight.add_(form.change(tensors), alpha=scale * factor)
