"""The cluster files, checked against the schemas that can be had offline. Nothing here calls a cloud."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hachimi_ray.cli import build_app
from hachimi_ray.options import DEFAULT_MODEL, ModelOptions, fill
from hachimi_ray.serve.options import ServeOptions
from tests.conftest import ROOT

pytestmark = pytest.mark.ray


KUBERAY = ROOT / "examples" / "kuberay"


def load(path):
    return yaml.safe_load(path.read_text())


@pytest.fixture(scope="module")
def pins():
    lines = (ROOT / "jobs" / "requirements.txt").read_text().splitlines()
    return {canonicalize_name(pin.name): pin for pin in (Requirement(line) for line in lines if line[0] != "#")}


def version(pin):
    (clause,) = pin.specifier
    assert clause.operator == "=="
    return clause.version


@pytest.fixture(scope="module")
def aws():
    """cluster.yaml as `ray up` sees it, with Ray's defaults filled in."""
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(load(ROOT / "cluster.yaml"))


@pytest.fixture(scope="module", params=[("rayjob.yaml", "rayClusterSpec"), ("rayservice.yaml", "rayClusterConfig")])
def kuberay_cluster(request):
    name, key = request.param
    return load(KUBERAY / name)["spec"][key]


def test_the_pins_cover_and_satisfy_the_projects_dependencies(pins):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert dependencies
    for needed in map(Requirement, dependencies):
        pin = pins.get(canonicalize_name(needed.name))
        assert pin and version(pin) in needed.specifier and needed.extras <= pin.extras, f"pin {needed}"


def test_aws_nodes_are_launch_requests_that_ec2_would_parse(aws):
    import botocore.session
    from botocore.validate import validate_parameters

    shape = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node_type in aws["available_node_types"].values():
        validate_parameters({**node_type["node_config"], "MinCount": 1, "MaxCount": 1}, shape)


def test_aws_has_a_cpu_head_and_declared_spot_gpus_that_scale_from_zero(aws):
    workers = dict(aws["available_node_types"])
    assert "GPU" not in workers.pop(aws["head_node_type"])["resources"]
    assert workers
    for worker in workers.values():
        assert worker["min_workers"] == 0 < worker["max_workers"]
        assert worker["resources"]["GPU"] >= 1
        assert worker["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"


def test_none_of_rays_aws_defaults_opens_the_dashboard_or_installs_a_nightly(aws):
    commands = " ".join(command for key in aws if key.endswith("_commands") for command in aws[key])
    assert re.findall(r"--dashboard-host=(\S+)", commands) == ["127.0.0.1"]
    assert "ray-wheels" not in commands
    assert "security_group" not in aws["provider"]
    assert aws["auth_mode"] == "token"


def test_the_cloud_files_set_every_variable_that_the_manual_asks_for_the_server(aws):
    exports = re.findall(r"^export .*", (ROOT / "docs" / "clusters.md").read_text(), re.MULTILINE)
    asked = set(re.findall(r"RAY_\w+=\w+", " ".join(exports)))
    head = load(KUBERAY / "rayservice.yaml")["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    assert asked and asked <= {option.removeprefix("--env ") for option in aws["docker"]["run_options"]}
    assert asked <= {f"{each['name']}={each.get('value')}" for each in head["containers"][0]["env"]}


def test_every_image_has_the_pinned_ray(pins, kuberay_cluster):
    text = (ROOT / "cluster.yaml").read_text() + (ROOT / "Dockerfile").read_text()
    versions = {*re.findall(r"rayproject/ray:([^-\s]+)", text), kuberay_cluster["rayVersion"]}
    assert versions == {version(pins["ray"])}


def test_the_dockerfile_copies_only_what_the_builder_is_sent_and_pins_the_same_torch(pins):
    text = (ROOT / "Dockerfile").read_text()
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copied = [source for line in re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE) for source in line.split()]
    assert {source.split("/")[0] for source in copied} == sent
    assert all(list(ROOT.glob(source)) for source in copied)
    assert re.findall(r"torch==([\d.]+)", text) == [version(pins["torch"])]


@pytest.mark.parametrize(
    ("linter", "file"),
    [("actionlint", ".github/workflows/ci.yml"), ("cfn-lint", "examples/aws/roles.yaml"), ("hadolint", "Dockerfile")],
)
def test_a_file_that_cannot_run_here_passes_its_linter(linter, file):
    program = shutil.which(linter) or shutil.which(linter, path=Path(sys.executable).parent)
    if not program:
        pytest.skip(f"{linter} is not installed")
    done = subprocess.run([program, file], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_workflows_check_of_the_real_weights_parses():
    last = load(ROOT / ".github" / "workflows" / "ci.yml")["jobs"]["real-weights"]["steps"][-1]["run"]
    _, name, *arguments = shlex.split(last)
    parsed = typer.main.get_command(build_app()).commands[name].make_context(name, arguments)
    assert (name, parsed.params["model"]) == ("check", DEFAULT_MODEL)


def test_kuberay_pods_pass_kubernetes_strict_schema(kuberay_cluster):
    for group in (kuberay_cluster["headGroupSpec"], *kuberay_cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)
        mounted = {mount["name"] for container in pod["spec"]["containers"] for mount in container["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["spec"]["volumes"]}


def test_rays_autoscaler_reads_gpus_that_scale_from_zero_in_the_kuberay_clusters(kuberay_cluster):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    resource = {"metadata": {"name": "hachimi", "namespace": "default"}, "spec": kuberay_cluster}
    gpu = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]["gpu"]
    assert gpu["resources"]["GPU"] == 1
    assert gpu["min_workers"] == 0 < gpu["max_workers"]
    assert kuberay_cluster["enableInTreeAutoscaling"]
    assert kuberay_cluster["authOptions"] == {"mode": "token"}


def test_the_rayjobs_command_parses_and_writes_to_object_storage():
    program, name, *arguments = shlex.split(load(KUBERAY / "rayjob.yaml")["spec"]["entrypoint"])
    command = typer.main.get_command(build_app()).commands[name]
    assert program == "hachimi"
    assert command.make_context(name, arguments).params["out"].startswith("s3://")


def test_the_rayservice_passes_serves_schema_with_no_key_ignored():
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(load(KUBERAY / "rayservice.yaml")["spec"]["serveConfigV2"])
    # Serve drops a misspelt key in silence, so what it kept must be all that it was given.
    assert ServeDeploySchema.model_validate(config).model_dump(mode="json", exclude_unset=True) == config
    (application,) = config["applications"]
    assert callable(import_attr(application["import_path"]))
    fill(application["args"], ModelOptions, ServeOptions)


def test_every_pod_of_the_rayservice_mounts_the_models_and_loras_that_it_serves():
    spec = load(KUBERAY / "rayservice.yaml")["spec"]
    _, options = fill(yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"], ModelOptions, ServeOptions)
    paths = [Path(path) for path in (options.lora_dir, *options.checkpoints().values()) if path.startswith("/")]
    assert len(paths) == 2
    for group in (spec["rayClusterConfig"]["headGroupSpec"], *spec["rayClusterConfig"]["workerGroupSpecs"]):
        mounts = [mount["mountPath"] for mount in group["template"]["spec"]["containers"][0]["volumeMounts"]]
        assert all(any(map(path.is_relative_to, mounts)) for path in paths)


def test_the_settings_that_serve_config_yaml_leaves_commented_out_are_valid():
    text = re.sub(r"^( {6})# (?=[a-z_]+:|  - )", r"\1", (ROOT / "serve_config.yaml").read_text(), flags=re.MULTILINE)
    _, options = fill(yaml.safe_load(text)["applications"][0]["args"], ModelOptions, ServeOptions)
    assert list(options.checkpoints()) == ["refiner", "anime"]
    assert options.lora_dir and options.models_mb and options.cpus_per_replica


def test_the_jobs_runtime_environment_is_one_that_ray_accepts(monkeypatch):
    from ray.runtime_env import RuntimeEnv

    monkeypatch.chdir(ROOT)
    given = load(ROOT / "jobs" / "runtime_env.yaml")
    assert given.keys() <= RuntimeEnv.known_fields
    assert (Path(RuntimeEnv(**given)["working_dir"]) / "hachimi_ray").is_dir()
    assert "torch" in " ".join(RuntimeEnv(**given, pip="jobs/requirements.txt")["pip"]["packages"])
