"""Chooses the windows that calibrate an encoder, and those that are held out to measure its error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from hachimi_ray.text.windows import Windower

# Few windows are enough: each has many rows, and calibration needs only a few statistics per channel.
CALIBRATION_WINDOWS = 16

BUILT_IN = (
    "",
    "a lighthouse",
    "two children flying a kite on a windy beach",
    "An old woman sells oranges from a wooden cart in a narrow street.",
    "portrait of a bearded fisherman, overcast light, 85mm, shallow depth of field, film grain",
    "1girl, solo, silver hair, green eyes, school uniform, rooftop, sunset, looking at viewer, smile",
    "blurry, low quality, jpeg artifacts, watermark, signature, extra fingers, cropped",
    'a neon sign that reads "OPEN 24 HOURS" above a diner door',
    "three red cubes stacked to the left of a blue glass sphere",
    "watercolour painting of a heron standing among reeds",
    "isometric 3D render of a tiny bakery, pastel colours, soft shadows",
    "Ein Fuchs schläft unter einer verschneiten Tanne",
    "雨の夜の東京、路地裏の小さなラーメン屋",
    "A bowl of ramen with a soft egg and spring onions, seen from above.",
    "the feeling of coming home",
    "pixel art spaceship, 16-bit, side view",
    "A yellow bus waits at a crossing while cyclists pass.",
    "macro photograph of frost on a spider's web at dawn",
    "flat vector logo of an owl, black on white, minimal",
    "a knight made of stained glass riding a giant snail through a library, oil on canvas",
    "1boy, armor, cape, holding sword, ruins, night, full moon, dynamic angle, masterpiece, best quality",
    "un mercado de flores al amanecer, fotografía callejera",
    "Wow! Fireworks over the harbour on New Year's Eve, 1999!",
    "a tabby cat asleep on a laptop keyboard",
    "Scandinavian living room with an oak floor, a linen sofa and large windows facing a lake",
    "charcoal sketch of a dancer in mid-leap",
    "A tennis player in white reaches for a low ball on a clay court.",
    "aerial view of terraced rice fields in morning mist, highly detailed, 8k",
    "The photograph shows a crowded railway platform late in the afternoon. In the foreground a man in a grey "
    "coat reads a folded newspaper, while behind him a family struggles with four suitcases and a pram. Low "
    "sunlight falls through the iron and glass roof in long stripes. A green train stands on the right with "
    "its doors open, and a large round clock hangs in the upper left corner.",
    "concept art of a floating city above a desert canyon, brass airships moored to sandstone towers, hanging "
    "gardens, waterfalls that dissolve into mist, tiny figures on rope bridges, volumetric light, warm palette "
    "with teal accents, wide angle, intricate architecture, matte painting, dramatic clouds, golden hour",
    "no humans, scenery, forest, river, moss, fern, mushroom, sunbeam, butterfly, stone lantern, torii, stairs, "
    "falling leaves, autumn, reflection, fog, bird, flower, grass, rock, tree, wide shot, traditional media",
    "A studio product shot of a matte black wristwatch lying on a slab of wet slate. Its hands point to ten past "
    "ten, droplets bead on the sapphire glass, and one softbox from the left leaves the rest in deep shadow.",
)


@dataclass(frozen=True)
class CalibrationSet:
    calibration: np.ndarray  # int32 [16, encoders, length]
    held_out: np.ndarray  # int32 [N, encoders, length]
    prompts: list[str]  # the prompt of each held-out window

    @property
    def digest(self) -> str:
        """Identifies a calibration by its input, since its results differ in the last bit between machines."""
        return xxhash.xxh3_128_hexdigest(self.calibration.astype("<i4").tobytes())


def choose_sample(windower: Windower, prompts: Sequence[str], held_out: int) -> CalibrationSet:
    """Split the user's windows two to one between calibration and held-out, and add built-in ones as needed."""
    own = _distinct_windows(windower, prompts)
    spare = [item for item in _distinct_windows(windower, BUILT_IN).items() if item[0] not in own]
    split = min(CALIBRATION_WINDOWS, len(own) - len(own) // 3)
    missing, items = CALIBRATION_WINDOWS - split, list(own.items())
    calibration = items[:split] + spare[:missing]
    judged = (items[split:] + spare[missing:])[:held_out]

    def stacked(chosen: list[tuple[bytes, str]]) -> np.ndarray:
        return np.stack([np.frombuffer(ids, "<i4").reshape(windower.empty.shape) for ids, _ in chosen])

    return CalibrationSet(stacked(calibration), stacked(judged), [prompt for _, prompt in judged])


def _distinct_windows(windower: Windower, prompts: Sequence[str]) -> dict[bytes, str]:
    """Map each window's ids to its prompt, in a pseudo-random order that does not depend on the input order."""
    if not prompts:
        return {}
    ordered = sorted(set(prompts))
    windows = windower(ordered)
    owners = np.repeat(np.arange(len(ordered)), windows.counts)
    found = {ids.astype("<i4").tobytes(): ordered[owner] for ids, owner in zip(windows.ids, owners, strict=True)}
    return dict(sorted(found.items(), key=lambda item: xxhash.xxh3_64_intdigest(item[0])))
