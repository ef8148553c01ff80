from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.checkpoint.tokenizer_files import write_tokenizer
from hachimi_ray.families.family import KINDS
from hachimi_ray.options import ModelOptions
from tests.reference import reference_encode, worst_row_error

CLIP_L = "conditioner.embedders.0.transformer.text_model."
CLIP_G = "conditioner.embedders.1.model."
PROMPTS = ["a red fox in the snow", "", "wow!!! a (blue:1.3) boat", "the old tree, " * 30]


def opened(model, **options):
    return open_checkpoint(ModelOptions(model=model, **options))


def identity(model, **options):
    return opened(model, **options).identity_parts


def save_tokenizers(checkpoint, folder):
    for tower in checkpoint.towers:
        write_tokenizer(tower.tokenizer, folder / tower.slot.folder("tokenizer"))


def default_tokenizers(monkeypatch, model):
    """Makes this model the one that gives its tokenizers to a checkpoint without any."""
    for name in ("clip_l", "clip_g"):
        monkeypatch.setitem(KINDS, name, KINDS[name]._replace(tokenizer=(str(model), KINDS[name].tokenizer[1])))


def errors_against(pipeline, model, prompts=PROMPTS, prompts_2=None, **options):
    """The worst row's relative error in the hidden states, and in the pooled vectors."""
    result = Encoder.load(model, precision="fp32", **options).encode(prompts, prompts_2)
    hidden, pooled = reference_encode(pipeline, prompts, prompts_2, layer=options.get("layer", -2))
    return worst_row_error(result.text_embeds, hidden), worst_row_error(result.pooled_text_embeds, pooled)
