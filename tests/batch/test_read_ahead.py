from safetensors.torch import load_file

from hachimi_ray.batch import read_ahead
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.options import ModelOptions


def test_exactly_the_tensors_in_use_are_read_ahead(tiny_model, monkeypatch):
    monkeypatch.setattr(read_ahead, "_PIECE_BYTES", 10_000)
    pieces = list(read_ahead.pieces_in_use(open_checkpoint(ModelOptions(model=tiny_model))))
    clip_l, clip_g = (load_file(file) for file in sorted(tiny_model.glob("text_encoder*/*.safetensors")))
    # SDXL takes nothing from CLIP-L's last layer or its final norm.
    used = [*clip_g.values(), *(each for key, each in clip_l.items() if ".2." not in key and "final" not in key)]
    read = b"".join(pieces)
    assert max(map(len, pieces)) == 10_000 and len(read) == sum(each.nbytes for each in used)
    assert all(each.numpy().tobytes() in read for each in used)
