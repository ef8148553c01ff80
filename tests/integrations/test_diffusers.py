"""The block for Modular Diffusers, against the text encoder steps that it replaces."""

import contextlib
import copy
import importlib

import pytest
import torch

from hachimi_ray import Client
from hachimi_ray.errors import InputError
from testbed.pipelines import tiny_anima
from tests.families.models import assert_close, reference
from tests.serve.conftest import api_over, load_actor

pytestmark = pytest.mark.slow

STEPS = {
    "stable_diffusion_xl.StableDiffusionXLTextEncoderStep": "sdxl",
    "stable_diffusion_3.StableDiffusion3TextEncoderStep": "sd3",
    "flux.FluxTextEncoderStep": "flux1",
    "flux2.Flux2KleinBaseTextEncoderStep": "flux2-klein",
    "flux2.Flux2KleinTextEncoderStep": "flux2-klein",
    "wan.WanTextEncoderStep": "wan",
    "z_image.ZImageTextEncoderStep": "z-image",
    "qwenimage.QwenImageTextEncoderStep": "qwen-image",
    "krea2.Krea2TextEncoderStep": "krea2",
    "krea2.Krea2TurboTextEncoderStep": "krea2",
    "anima.AnimaTextEncoderStep": "anima",
}
PROMPTS = ["two children flying a kite on a windy beach", "a lighthouse"]


@pytest.fixture
def served(family_model, tiny_model):
    """Gives a family's folder, and a client of a server that has it."""
    with contextlib.ExitStack() as stack:

        def serve(family):
            model = tiny_model if family == "sdxl" else family_model(family)
            return model, Client(str(stack.enter_context(api_over(load_actor(model))).base_url))

        yield serve


def step_named(path):
    module, name = path.split(".")
    return getattr(importlib.import_module(f"diffusers.modular_pipelines.{module}.encoders"), name)()


def with_encoders(pipeline, model):
    own = reference(model).pipeline
    names = [name for name in pipeline.component_names if name.startswith(("text_encoder", "tokenizer", "t5_"))]
    pipeline.update_components(**{name: getattr(own, name) for name in names})
    return pipeline


def remote(step, client):
    from hachimi_ray.integrations.diffusers import ServerTextEncoderStep

    return ServerTextEncoderStep(step, client).init_pipeline()


@pytest.mark.parametrize("path", STEPS)
def test_the_block_gives_the_outputs_of_the_step_that_it_replaces(served, path):
    model, client = served(STEPS[path])
    own, ours = with_encoders(step_named(path).init_pipeline(), model), remote(step_named(path), client)
    assert set(ours.component_names) <= {"guider"}
    for negative in (None, ["blurry", "a windy beach"]):
        given = {"prompt": PROMPTS} | (
            {"negative_prompt": negative} if "negative_prompt" in own.blocks.input_names else {}
        )
        if negative is None and path.startswith("qwenimage"):  # it gives one negative for all, which it can't then use
            given["prompt"] = PROMPTS[0]
        names = step_named(path).intermediate_output_names
        # Z-Image's step overwrites the lists that it is given.
        got, wanted = (pipeline(**copy.deepcopy(given)).get(names) for pipeline in (ours, own))
        for name, theirs in wanted.items():
            if theirs is None:
                assert got[name] is None
            elif path.startswith("krea2"):  # its padding, which is masked, is in the middle
                mask = name.removesuffix("_mask") + "_mask"
                assert_close([got[name][got[mask]].float()], [theirs[wanted[mask].bool()].float()])
            else:
                assert_close(
                    got[name] if isinstance(theirs, list) else [got[name]],
                    theirs if isinstance(theirs, list) else [theirs],
                )


def test_anima_gives_the_same_latents_with_the_server_as_with_its_own_encoder(served):
    import diffusers

    from hachimi_ray.integrations.diffusers import with_server

    model, client = served("anima")
    blocks = diffusers.AnimaAutoBlocks()
    served_blocks = with_server(blocks, client)
    assert {"text_encoder", "tokenizer", "t5_tokenizer"} == set(blocks.component_names) - set(
        served_blocks.component_names
    )
    own, ours = (tiny_anima({"text_encoder": each.sub_blocks["text_encoder"]}) for each in (blocks, served_blocks))
    with_encoders(own, model)

    def latents(pipeline, prompt):
        size = {"height": 32, "width": 32, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
        return pipeline(prompt=prompt, negative_prompt="blurry", **size, output="latents")

    wanted = latents(own, PROMPTS[0])
    assert (latents(ours, PROMPTS[0]) - wanted).norm() < (latents(ours, PROMPTS[1]) - wanted).norm() / 100


def test_what_would_give_other_embeddings_is_refused(served):
    from diffusers.modular_pipelines import SequentialPipelineBlocks

    from hachimi_ray.integrations.diffusers import with_server

    (_, sd3), (_, wan) = served("sd3"), served("wan")
    sd3_step, wan_step = (step_named(path) for path in STEPS if STEPS[path] in ("sd3", "wan"))
    for step, client, given, message in [
        (sd3_step, sd3, {"prompt_3": "a boat"}, "does not take prompt_3"),
        (sd3_step, sd3, {"max_sequence_length": 77}, "--max-length is 256"),
        (wan_step, sd3, {}, "The server's model is Stable Diffusion 3"),
        (wan_step, wan, {"max_sequence_length": 4}, "--max-length is 512"),
    ]:
        with pytest.raises(InputError, match=message):
            remote(step, client)(prompt=PROMPTS, **given)
    assert remote(wan_step, wan)(prompt=PROMPTS, max_sequence_length=100, output="prompt_embeds").shape[1] == 100
    with pytest.raises(InputError, match="no text encoder step"):
        with_server(SequentialPipelineBlocks.from_blocks_dict({"own": remote(wan_step, wan).blocks}), wan)
