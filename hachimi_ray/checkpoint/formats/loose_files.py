"""A folder with clip_l.safetensors and clip_g.safetensors, as ComfyUI keeps SDXL's encoders."""

from pathlib import Path

from hachimi_ray.checkpoint.configs import TowerName
from hachimi_ray.checkpoint.formats.files import TensorFile
from hachimi_ray.checkpoint.formats.folder_layout import LOOSE_FILES, loose_files
from hachimi_ray.checkpoint.formats.single_file import projection_key, tower_from_shapes
from hachimi_ray.checkpoint.formats.stored_tower import StoredTower
from hachimi_ray.checkpoint.keys import Naming
from hachimi_ray.errors import CheckpointError


def holds_loose_files(path: Path) -> bool:
    return path.is_dir() and bool(loose_files([file.name for file in path.iterdir()]))


def read_loose_files(folder: Path, name: str) -> list[StoredTower]:
    found = loose_files([file.name for file in folder.iterdir()])
    for lacking in (file for tower, file in LOOSE_FILES.items() if tower not in found):
        raise CheckpointError(f"{name} has no {lacking}. SDXL needs both {' and '.join(LOOSE_FILES.values())}.")
    small, large = (TensorFile(folder / file, f"{name.rstrip('/')}/{file}") for file in found.values())
    # CLIP-L's file often has a projection too, so swapped or duplicated files would load.
    if (first := _tower(small, "clip_l")).config.width >= _tower(large, "clip_l").config.width:
        raise CheckpointError(
            f"{large.name} is not bigG, which is wider than the encoder in {small.name}. Check the two files' names."
        )
    return [first, _tower(large, "clip_g")]


def _tower(file: TensorFile, name: TowerName) -> StoredTower:
    projection = projection_key(file, "")
    if any(key.startswith("transformer.resblocks.") for key in file.shapes):
        return tower_from_shapes(file, name, Naming("open_clip", "", projection))
    prefix = "text_model." if any(key.startswith("text_model.") for key in file.shapes) else ""
    return tower_from_shapes(file, name, Naming("transformers", prefix, projection))
