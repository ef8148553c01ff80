"""A block for Modular Diffusers that takes a pipeline's text conditioning from a hachimi server."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING, Any

from diffusers.modular_pipelines import ModularPipelineBlocks

from hachimi_ray.client import Choices, Client
from hachimi_ray.conditioning import Conditioning
from hachimi_ray.errors import InputError
from hachimi_ray.families.registry import FAMILIES, family_named

if TYPE_CHECKING:
    from typing_extensions import Unpack

_STEPS = {  # the family of each of diffusers' text encoder steps
    "StableDiffusionXLTextEncoderStep": "sdxl",
    "StableDiffusion3TextEncoderStep": "sd3",
    "FluxTextEncoderStep": "flux1",
    "Flux2KleinTextEncoderStep": "flux2-klein",
    "Flux2KleinBaseTextEncoderStep": "flux2-klein",
    "WanTextEncoderStep": "wan",
    "ZImageTextEncoderStep": "z-image",
    "QwenImageTextEncoderStep": "qwen-image",
    "Krea2TextEncoderStep": "krea2",
    "Krea2TurboTextEncoderStep": "krea2",
    "AnimaTextEncoderStep": "anima",
}
_HONOURED = ("prompt", "prompt_2", "negative_prompt", "max_sequence_length")
_FOR_THE_DENOISER = ("joint_attention_kwargs", "cross_attention_kwargs")  # a local encoder's LoRAs would read them too


def with_server(blocks: Any, client: Client, **choices: Unpack[Choices]) -> Any:
    """A copy of a modular pipeline's blocks in which the server encodes the text, so that no text encoder is loaded.

    `choices` are those of `Client.encode`: `model`, `dialect`, `layer` and `loras`.
    """

    def replaced(block: Any) -> int:
        steps = {name: each for name, each in block.sub_blocks.items() if type(each).__name__ in _STEPS}
        block.sub_blocks.update({name: ServerTextEncoderStep(each, client, **choices) for name, each in steps.items()})
        return len(steps) + sum(map(replaced, block.sub_blocks.values()))

    if not replaced(blocks := copy.deepcopy(blocks)):
        titles = ", ".join(dict.fromkeys(FAMILIES[name].title for name in _STEPS.values()))
        raise InputError(f"{type(blocks).__name__} has no text encoder step of a supported model. Those are {titles}.")
    return blocks


class ServerTextEncoderStep(ModularPipelineBlocks):
    """Has the inputs and outputs of `step`, which is one of diffusers' text encoder steps, but none of its encoders."""

    def __init__(self, step: Any, client: Client, **choices: Unpack[Choices]) -> None:
        super().__init__()
        if type(step).__name__ not in _STEPS:
            raise InputError(f"{type(step).__name__} is not the text encoder step of a supported model.")
        self.model_name, self._step, self._client, self._choices = step.model_name, step, client, choices
        self._family = _STEPS[type(step).__name__]

    @property
    def description(self) -> str:
        return "Takes the text conditioning from a hachimi server."

    @property
    def expected_components(self) -> list[Any]:
        return [each for each in self._step.expected_components if each.default_creation_method == "from_config"]

    @property
    def expected_configs(self) -> list[Any]:
        return self._step.expected_configs

    @property
    def inputs(self) -> list[Any]:
        return self._step.inputs

    @property
    def intermediate_outputs(self) -> list[Any]:
        return self._step.intermediate_outputs

    def __call__(self, components: Any, state: Any) -> tuple[Any, Any]:
        block_state = self.get_block_state(state)
        given = {each.name: getattr(block_state, each.name) for each in self.inputs}
        self._refuse_other_inputs(given)
        negative = self._negative(components, given.get("negative_prompt"))
        encoded = self._client.encode(given["prompt"] or "", given.get("prompt_2"), negative, **self._choices)
        if (served := family_named(encoded.family)).name != self._family:
            raise InputError(
                f"The server's model is {served.title}, and this pipeline's is "
                f"{FAMILIES[self._family].title}. Choose the right one with `model`."
            )
        denoiser = getattr(components, "transformer", None) or getattr(components, "unet", None)
        arguments = _at_length(encoded, given.get("max_sequence_length")).pipeline_kwargs(
            device=components._execution_device, dtype=denoiser.dtype if denoiser else components.dtype
        )
        for output in self.intermediate_outputs:
            setattr(block_state, output.name, arguments.get(output.name))
        self.set_block_state(state, block_state)
        return components, state

    def _refuse_other_inputs(self, given: dict[str, Any]) -> None:
        for each in self.inputs:
            if each.name not in _HONOURED + _FOR_THE_DENOISER and given[each.name] not in (None, each.default):
                fix = "Choose the layer with `layer` instead" if each.name == "clip_skip" else "Leave it out"
                raise InputError(f"A hachimi server does not take {each.name}. {fix}.")

    def _negative(self, components: Any, given: Any) -> Any:
        """The negative prompts to request, where None in a list stands for zeros."""
        if not any(each.name == "guider" for each in self.expected_components):  # SD3's encodes one only if given
            return given
        has_outputs = any(each.name.startswith("negative_") for each in self.intermediate_outputs)
        if not (has_outputs and components.guider.num_conditions > 1):
            return None
        if given is not None:
            return given
        return [None if components.config.get("force_zeros_for_empty_prompt") else ""]


def _at_length(encoded: Conditioning, rows: int | None) -> Conditioning:
    """The pipeline's max_sequence_length may differ from the server's only where that changes nothing."""
    if rows in (None, encoded.max_length):
        return encoded
    lengths = [each for each in (encoded.text_lengths, encoded.negative_text_lengths) if each is not None]
    lengths += [(ids >= 0).sum(1) for ids in (encoded.token_ids, encoded.negative_token_ids) if ids is not None]
    if not lengths or max(int(each.max()) for each in lengths) >= min(rows, encoded.max_length):
        raise InputError(
            f"max_sequence_length is {rows}, and the server's --max-length is {encoded.max_length}, which gives "
            "these prompts other embeddings. Set both to the same number."
        )
    return dataclasses.replace(encoded, max_length=rows)
