"""A small CLIP-style tokenizer for generated checkpoints, which need no download."""

import json
from itertools import pairwise

from tokenizers.pre_tokenizers import ByteLevel

from hachimi_ray.checkpoint.tokenizer_files import END, START
from hachimi_ray.text.clip_tokenizer import Token, TokenizerData

_WORDS = """
a an the of in on at by to and with from is are its over under near next behind through photo
painting portrait drawing illustration oil watercolor style detailed close up view background light
lighting red blue green yellow white black brown golden orange pink dark bright small large old
young tall wooden man woman girl boy people person cat dog fox bird horse car boat train house city
street room table chair tree forest mountain lake river sea beach field flower sky sun moon night
sunset morning snow rain water hair eyes smile dress hat sitting standing walking wearing holding
looking two three one
"""


def small_tokenizers() -> tuple[TokenizerData, TokenizerData]:
    """Byte-level BPE that knows some common words. Like SDXL's, the second pads with "!"."""
    merges: dict[tuple[str, str], int] = {}
    for word in _WORDS.split():
        pieces = [*word[:-1], word[-1] + "</w>"]
        while len(pieces) > 1:
            pairs = list(pairwise(pieces))
            pair = min(pairs, key=lambda pair: merges.get(pair, len(merges)))
            merges.setdefault(pair, len(merges))
            index = pairs.index(pair)
            pieces[index : index + 2] = ["".join(pair)]
    alphabet = sorted(ByteLevel.alphabet())
    texts = [*alphabet, *(c + "</w>" for c in alphabet), *map("".join, merges), START, END]
    vocab = {text: id_ for id_, text in enumerate(dict.fromkeys(texts))}
    start, end = Token(START, (vocab[START],)), Token(END, (vocab[END],))
    bang = Token("!", (vocab["!"],), normalized=False)
    model = json.dumps(vocab), "\n".join(map(" ".join, merges))
    return (
        TokenizerData(*model, (start, end), start, end, end, end, len(vocab)),
        TokenizerData(*model, (bang, start, end), start, end, end, bang, len(vocab)),
    )
