"""Exported files, read as their consumers read them: by name, each a [rows, width] array."""

import io
import tarfile

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors.numpy import load_file


def files(folder):
    found = folder.rglob("*.safetensors")
    return [(str(file.relative_to(folder).with_suffix("")), load_file(file)["text_embeds"][0]) for file in found]


def parquet(folder):
    rows = []
    for file in sorted(folder.glob("*.parquet")):
        table = pq.ParquetFile(file).read()
        for id, text in zip(table["id"].to_pylist(), table["prompt_embeds"], strict=True):
            rows.append((id, text.values.flatten().to_numpy().reshape(len(text), -1)))
    return rows


def webdataset(folder):
    rows = []
    for file in folder.rglob("*.tar"):
        with tarfile.open(file) as tar:
            for name in (name for name in tar.getnames() if name.endswith(".id.txt")):
                text = tar.extractfile(name.removesuffix("id.txt") + "text_embeds.npy").read()
                rows.append((tar.extractfile(name).read().decode(), np.load(io.BytesIO(text))))
    return rows


def simpletuner(folder):
    found = folder.glob("*-sdxl.pt")
    return [(file.name[:32], torch.load(file, weights_only=True)["prompt_embeds"][0].numpy()) for file in found]


def kohya(folder):
    rows = []
    for file in folder.rglob("*_te_outputs.npz"):
        with np.load(file) as arrays:
            image = str(file.relative_to(folder)).removesuffix("_te_outputs.npz") + ".png"
            rows.append((image, np.hstack([arrays["hidden_state1"], arrays["hidden_state2"]])))
    return rows
