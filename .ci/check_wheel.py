"""Checks that extract and serve work outside the repository. Run it with a Python that has the wheel installed."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

import hachimi_ray
from hachimi_ray.checkpoint.generate import generate_checkpoint

HACHIMI = Path(sys.executable).with_name("hachimi")
PROMPTS = ["a red fox", "a lighthouse at dusk"]
TIMEOUT_S = 240


@contextlib.contextmanager
def server(model: Path) -> Iterator[str]:
    with subprocess.Popen([HACHIMI, "serve", "--model", model, "--port", "0"], stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(TIMEOUT_S, process.kill)
        watchdog.start()
        try:
            ready = re.match(r"Ready at (\S+)", process.stdout.readline().decode())
            assert ready, "hachimi serve did not start"
            yield ready[1]
        finally:
            process.terminate()
            process.wait()
            watchdog.cancel()
    assert process.returncode == 0, f"hachimi serve stopped with exit status {process.returncode}"


def main() -> None:
    package = Path(hachimi_ray.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed wheel"
    assert (package / "py.typed").exists()

    model = generate_checkpoint(Path("model"))
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    for arguments in (
        ["--version"],
        ["extract", "prompts.txt", "--out", "store", "--model", model, "--address", "local"],
        ["inspect", "store", "--verify", "--html", "report.html"],
    ):
        subprocess.run([HACHIMI, *arguments], check=True, timeout=TIMEOUT_S)
    assert Path("report.html").stat().st_size

    stored = torch.stack([row["text_embeds"] for row in hachimi_ray.Store("store")]).float()
    with server(model) as url, hachimi_ray.Client(url) as client:
        served = client.encode(PROMPTS).text_embeds.float()
    error = ((served - stored).norm(dim=-1) / stored.norm(dim=-1)).max().item()
    # On a CPU that uses bf16, batches of different sizes round differently.
    assert error < 2e-2, f"served and stored embeddings differ by {error}"
    print(f"The wheel extracts and serves; their embeddings differ by {error:.1e}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
