"""A real `ray start` and `ray job submit`, with token auth, as docs/clusters.md shows them."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from hachimi_ray import Encoder, Store
from hachimi_ray.exports.export import export
from hachimi_ray.location import Location
from hachimi_ray.store.record import recorded_exports
from testbed.pipelines import tiny_pipeline
from tests.batch.fakes import Spelling, numbered, write_lines
from tests.conftest import ROOT
from tests.exports.test_export import contents
from tests.fast.plugin import STARTUP
from tests.processes import WITHOUT_REPORTS, free_port, quiet_ray_environment, wait_for
from tests.stores import build_store

pytestmark = pytest.mark.ray

RAY = str(Path(sys.executable).with_name("ray"))


@pytest.fixture(scope="module")
def submit(tmp_path_factory):
    home, dashboard = tmp_path_factory.mktemp("home"), free_port()
    environment = os.environ | quiet_ray_environment(home) | {"PATH": f"{Path(RAY).parent}:{os.environ['PATH']}"}
    environment["PYTHONPATH"] = str(STARTUP)  # the job brings the package
    environment |= WITHOUT_REPORTS
    start = [RAY, "start", "--head", "--block", "--num-cpus=1", f"--object-store-memory={100 << 20}"]
    start += [f"--port={free_port()}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"]
    start += ["--min-worker-port=0", "--max-worker-port=0", f"--ray-client-server-port={free_port()}"]
    log = home / "ray.log"

    def submit(*arguments, script="jobs/extract.py", **variables):
        command = [RAY, "job", "submit", "--address", f"http://127.0.0.1:{dashboard}"]
        command += ["--runtime-env", "jobs/runtime_env.yaml", "--", "python", script, *map(str, arguments)]
        return subprocess.run(
            command, cwd=ROOT, env=environment | variables, capture_output=True, text=True, timeout=300
        )

    with log.open("w") as output, subprocess.Popen(start, env=environment, stdout=output, stderr=output) as head:
        try:
            wait_for(lambda: "--block" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield submit
        finally:
            for process in (psutil.Process(head.pid), *psutil.Process(head.pid).children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):  # asked politely, Ray drains for half a minute
                    process.kill()


def test_a_submitted_job_fills_the_store_and_logs_plain_lines(submit, tiny_model, tmp_path):
    prompts = write_lines(tmp_path / "p.txt", numbered(12))
    result = submit(prompts, "--out", tmp_path / "store", "--model", tiny_model)
    assert result.returncode == 0, result.stdout + result.stderr
    log = result.stdout[result.stdout.index("Encoding: ") : result.stdout.index("  time ")]
    assert "encoded     12" in log and not {"\x1b", "\r"} & set(log)
    assert Store(tmp_path / "store")[11]["prompt"] == numbered(12)[11]


def test_a_submitted_export_runs_on_the_jobs_cluster(submit, tiny_model, tmp_path):
    build_store(numbered(3), out=(store := tmp_path / "store"), model=tiny_model, encode=Spelling())
    result = submit(store, "--format", "files", "--out", tmp_path / "out", script="jobs/export.py")
    assert result.returncode == 0 and "3 written" in result.stdout, result.stdout + result.stderr
    assert recorded_exports(Location(store))[0].address
    export(store, "files", tmp_path / "here")
    assert contents(tmp_path / "out") == contents(tmp_path / "here")


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_the_pipeline_encodes_images_and_captions_on_one_cpu_and_trains_on_them(submit, tiny_model, tmp_path):
    from ray.data.collate_fn import DefaultCollateFn

    pipeline = tiny_pipeline(tiny_model)
    pipeline.save_pretrained(tmp_path / "model")
    wide, tall = (np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8) for size in [(16, 24), (20, 16)])
    (tmp_path / "a tall one.png").write_bytes(png(tall))
    images = [{"bytes": png(wide)}, {"bytes": png(wide)}, {"path": str(tmp_path / "a tall one.png")}, None]
    captions = ["a fox", None, "a dog in the snow, " * 20, "no image"]
    pq.write_table(pa.table({"row": range(4), "caption": captions, "image": images}), tmp_path / "in.parquet")
    arguments = [tmp_path / "in.parquet", tmp_path / "out", "--model", tmp_path / "model", "--max-windows", 2]
    arguments += ["--image-column", "image", "--resolution", 16, "--train-steps", 3]

    result = submit(*arguments, script="jobs/pipeline.py")

    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"^step \d loss \d+\.\d+$", result.stdout, re.MULTILINE)) == 3
    table = pq.read_table(tmp_path / "out").sort_by("row")
    assert table["caption"].to_pylist() == captions[::2]
    batch = DefaultCollateFn(combine_chunks=True)(table.drop_columns("caption"))  # as in iter_torch_batches
    expected = Encoder.load(tiny_model, max_windows=2).encode(captions[::2])
    for name in ("text_embeds", "pooled_text_embeds", "windows"):
        torch.testing.assert_close(batch[name], getattr(expected, name), rtol=2e-3, atol=1e-3)
    centres = pipeline.image_processor.preprocess([Image.fromarray(wide[:, 4:20]), Image.fromarray(tall[2:18])])
    latents = pipeline.vae.encode(centres).latent_dist
    torch.testing.assert_close([batch["latent_mean"], batch["latent_std"]], [latents.mean, latents.std])
    assert batch["time_ids"].tolist() == [[16, 24, 0, 4, 16, 16], [20, 16, 2, 0, 16, 16]]


def test_a_job_with_a_relative_output_fails_and_names_the_fix(submit, tiny_model):
    result = submit("examples/prompts.txt", "--out", "store", "--model", tiny_model)
    assert result.returncode != 0
    assert "Give an absolute path" in result.stdout and "Traceback" not in result.stdout


def test_a_wrong_token_is_refused(submit):
    result = submit("examples/prompts.txt", RAY_AUTH_TOKEN="0" * 64)
    assert result.returncode != 0 and "Authentication" in result.stdout + result.stderr
