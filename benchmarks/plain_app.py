"""The baseline of the serving benchmark: diffusers' `encode_prompt` behind a simple FastAPI app.

python -m benchmarks.plain_app MODEL PORT
"""

import sys
import threading

import torch
import uvicorn
from fastapi import FastAPI, Response
from pydantic import BaseModel
from safetensors.torch import save

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.check.reference import Reference
from hachimi_ray.encoder.sizing import resolve_precision
from hachimi_ray.options import ModelOptions


class Prompts(BaseModel):
    prompts: list[str]


def main(model: str, port: str) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    reference = Reference(open_checkpoint(ModelOptions(model=model)), DTYPES[resolve_precision("auto", device)], device)
    turn = threading.Lock()  # a pipeline is not thread-safe, and taking turns is faster than competing
    app = FastAPI()

    @app.post("/v1/encode")
    def encode(body: Prompts) -> Response:
        with turn:
            text, pooled = reference.encode(body.prompts)
        tensors = {"text_embeds": text.half().cpu().contiguous(), "pooled_text_embeds": pooled.half().cpu()}
        return Response(save(tensors), media_type="application/octet-stream")

    @app.get("/health")
    def health() -> None: ...

    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    main(*sys.argv[1:])
