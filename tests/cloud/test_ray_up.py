"""Ray's own `ray up` and autoscaler, run on cluster.yaml by the manual's steps, against moto on loopback.

The only programs on their PATH are an `ssh` and an `rsync` that record their arguments and run nothing.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import boto3
import httpx2
import pytest
import yaml

from hachimi_ray.cluster.sizing import Nodes, possible_nodes, size_pool
from hachimi_ray.options import ModelOptions, fill
from hachimi_ray.serve.deploy.placement import size_replicas
from hachimi_ray.serve.options import ServeOptions
from tests.cloud.autoscaler import HEAD_ADDRESS
from tests.conftest import ROOT
from tests.fast.plugin import GUARD
from tests.processes import free_port, wait_for

pytestmark = pytest.mark.ray

SECRETS = {"HACHIMIMT_API_KEY": "key-of-the-test", "HF_TOKEN": "hf_of_the_test"}
GPU_TYPES = {"g6.2xlarge": "L4", "g5.2xlarge": "A10G"}
HEAD_TYPE = "m6id.2xlarge"
NODE_HOME = "/home/ray"
# One file per call, with the answers of a new instance that has Docker.
RECORDER = f"""#!/bin/sh
printf '%s\\0' "${{0##*/}}" "$@" > "$CALLS/$({shutil.which("date")} +%s%N)-$$"
case "$*" in
*"command -v docker"*) echo /usr/bin/docker ;;
*.Config.Env*) echo '["HOME={NODE_HOME}"]' ;;
*"printenv HOME"*) echo {NODE_HOME} ;;
*/proc/meminfo*) echo "MemAvailable: 30000000 kB" ;;
esac
# `ray up` sends the head its config from a temporary file.
for word; do case "$word" in "$TMPDIR"/ray-bootstrap-*) {shutil.which("cp")} "$word" "$TMPDIR/bootstrap" ;; esac; done
"""


class Cloud:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
        for name in ("bin", "calls", "laptop"):
            (folder / name).mkdir()
        for name in ("ssh", "rsync"):
            (folder / "bin" / name).write_text(RECORDER)
            (folder / "bin" / name).chmod(0o755)

    def client(self, service):
        keys = {name.lower(): value for name, value in self.keys.items()}
        return boto3.client(service, "us-west-2", endpoint_url=self.url, **keys)

    def run(self, *command, home, keys):
        environment = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "CALLS": self.folder / "calls",
            "FAST_TESTS_VIOLATIONS": self.folder / "other-hosts",
            "HOME": home,
            "PATH": self.folder / "bin",
            "PYTHONPATH": GUARD,  # refuses every host but loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "TMPDIR": self.folder,
        }
        done = subprocess.run(
            [sys.executable, *command], cwd=ROOT, env=environment | keys, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        assert not (self.folder / "other-hosts").exists()

    def check_permissions(self, after_requests):
        httpx2.post(f"{self.url}/moto-api/reset-auth", content=after_requests).raise_for_status()

    def instances(self):
        found = self.client("ec2").describe_instances()["Reservations"]
        return {each["InstanceType"]: each for reservation in found for each in reservation["Instances"]}

    def calls(self, instance):
        """The arguments of each call of `ssh` and `rsync` that went to this instance, in order."""
        address = re.compile(rf"ubuntu@({instance['PublicIpAddress']}|{instance['PrivateIpAddress']})(:|$)")
        calls = [file.read_text().split("\0")[:-1] for file in sorted((self.folder / "calls").iterdir())]
        return [call for call in calls if any(map(address.match, call))]

    def commands(self, instance):
        """The commands for the instance or its container, without the shells that Ray wraps them in."""
        lines = [" ".join(call[call.index("bash") :]) for call in self.calls(instance) if call[0] == "ssh"]
        return [unwrapped(line) for line in lines]

    def files(self, instance):
        """For each path under the container's home, the path that was sent."""
        sent = [call[-2:] for call in self.calls(instance) if call[0] == "rsync"]
        return {target.split("~/")[1].rstrip("/"): source for source, target in sent}


def unwrapped(line):
    while line.startswith(("bash ", "docker exec -it ")):
        line = shlex.split(line)[-1]
        if wrapped := re.fullmatch(r"source ~/.bashrc; .*? && \((.*)\)", line, re.DOTALL):
            line = wrapped[1]
    return line


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    port = free_port()
    cloud = Cloud(tmp_path_factory.mktemp("aws"), f"http://127.0.0.1:{port}")
    log = cloud.folder / "moto.log"
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            wait_for(lambda: "Running on" in log.read_text())
            create_roles(cloud)
            start_head(cloud)
            start_workers(cloud)
            yield cloud
        finally:
            server.kill()


def create_roles(cloud):
    cloud.client("cloudformation").create_stack(
        StackName="hachimi",
        TemplateBody=(ROOT / "examples" / "aws" / "roles.yaml").read_text(),
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "my-bucket"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )


def start_head(cloud):
    laptop = cloud.folder / "laptop"
    (laptop / "hachimi-cluster.env").write_text("".join(f"{name}={value}\n" for name, value in SECRETS.items()))
    image = cloud.client("ec2").describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
    (laptop / "cluster.yaml").write_text((ROOT / "cluster.yaml").read_text().replace("ami-FILL-IN", image))
    cloud.run(
        Path(sys.executable).with_name("ray"), "up", "--yes", laptop / "cluster.yaml", home=laptop, keys=cloud.keys
    )


def start_workers(cloud):
    """The autoscaler sees only the files that `ray up` sent to the head, and may do only what the head's role may."""
    head, home = cloud.instances()[HEAD_TYPE], cloud.folder / "head"
    for path, source in cloud.files(head).items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        source = cloud.folder / "bootstrap" if path == "ray_bootstrap_config.yaml" else ROOT / source
        (shutil.copytree if source.is_dir() else shutil.copy)(source, home / path)
    name = head["IamInstanceProfile"]["Arn"].rpartition("/")[2]
    (role,) = cloud.client("iam").get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]
    given = cloud.client("sts").assume_role(RoleArn=role["Arn"], RoleSessionName="head")["Credentials"]
    keys = {
        "AWS_ACCESS_KEY_ID": given["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": given["SecretAccessKey"],
        "AWS_SESSION_TOKEN": given["SessionToken"],
    }
    cloud.check_permissions(after_requests="0")
    cloud.run(Path(__file__).with_name("autoscaler.py"), head["InstanceId"], *GPU_TYPES.values(), home=home, keys=keys)
    cloud.check_permissions(after_requests="inf")


def first(commands, text):
    return next(number for number, command in enumerate(commands) if text in command)


def test_the_head_and_both_kinds_of_spot_worker_are_set_up(cloud):
    instances = cloud.instances()
    assert instances.keys() == {HEAD_TYPE, *GPU_TYPES}
    for kind, instance in instances.items():
        is_worker, commands = kind in GPU_TYPES, cloud.commands(instance)
        assert {"Key": "ray-node-status", "Value": "up-to-date"} in instance["Tags"]
        assert (instance.get("InstanceLifecycle") == "spot") == is_worker
        assert instance["IamInstanceProfile"]["Arn"].endswith("/hachimi-worker" if is_worker else "/hachimi-head")
        steps = [first(commands, text) for text in ("docker run", "--requirement", "--no-deps", "ray start")]
        assert steps == sorted(steps)
        container = commands[steps[0]]
        assert container.split()[-2].endswith("-gpu" if is_worker else "-cpu")
        assert ("--gpus all" in container) == is_worker
        assert "RAY_SERVE_ENABLE_HA_PROXY=1" in container


def test_only_ssh_is_open_to_the_outside(cloud):
    names = {group["GroupId"] for instance in cloud.instances().values() for group in instance["SecurityGroups"]}
    groups = cloud.client("ec2").describe_security_groups(GroupIds=list(names))["SecurityGroups"]
    rules = [rule for group in groups for rule in group["IpPermissions"] if rule["IpRanges"] or rule["Ipv6Ranges"]]
    assert [(rule["FromPort"], rule["ToPort"]) for rule in rules] == [(22, 22)]


@pytest.mark.parametrize("kind", [HEAD_TYPE, *GPU_TYPES])
def test_ray_starts_with_the_api_key_and_the_hub_token_which_no_command_shows(cloud, kind, tmp_path):
    instance = cloud.instances()[kind]
    assert not any(secret in word for call in cloud.calls(instance) for word in call for secret in SECRETS.values())
    source = Path(cloud.files(instance)["hachimi-cluster.env"])
    commands = cloud.commands(instance)
    start = commands[first(commands, "ray start")].replace(NODE_HOME, str(source.parent))
    (tmp_path / "ray").write_text(f'#!/bin/sh\necho "$@"; {shutil.which("env")}')
    (tmp_path / "ray").chmod(0o755)
    shown = subprocess.check_output([shutil.which("bash"), "-c", start], env={"PATH": tmp_path}, text=True)
    arguments, *variables = shown.splitlines()
    assert {f"{name}={value}" for name, value in SECRETS.items()} <= set(variables)
    assert ("--head" if kind == HEAD_TYPE else f"--address={HEAD_ADDRESS}:6379") in arguments.split()


def test_the_files_that_a_worker_gets_build_the_whole_package(cloud, tmp_path):
    for path, source in cloud.files(cloud.instances()["g6.2xlarge"]).items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, tmp_path / path)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path / "source", check=True)
    (wheel,) = (tmp_path / "source" / "dist").iterdir()
    modules = {str(file.relative_to(ROOT)) for file in (ROOT / "hachimi_ray").rglob("*.py")}
    assert modules <= set(zipfile.ZipFile(wheel).namelist())


def test_on_the_lone_head_a_job_and_the_server_ask_for_gpus(cloud, monkeypatch):
    monkeypatch.setenv("HOME", str(cloud.folder / "head"))
    nodes = [Nodes(cpus=8, gpus=0)], possible_nodes()
    assert size_pool(*nodes, actors=(16, 16)).gpus == 1
    (application,) = yaml.safe_load((ROOT / "serve_config.yaml").read_text())["applications"]
    replicas = size_replicas(*nodes, fill(application["args"], ModelOptions, ServeOptions)[1], embedded=False)
    assert (replicas.gpus, replicas.initial, replicas.maximum) == (1, 1, 4)


def test_the_head_may_pass_the_workers_role_and_create_the_spot_role(cloud):
    """EC2 asks for these on the caller's behalf, and moto does not."""
    iam = cloud.client("iam")
    attached = iam.list_attached_role_policies(RoleName="hachimi-head")["AttachedPolicies"]
    policies = [iam.get_policy_version(PolicyArn=each["PolicyArn"], VersionId="v1") for each in attached]
    statements = [each for policy in policies for each in policy["PolicyVersion"]["Document"]["Statement"]]
    allowed = {each["Action"]: each for each in statements if isinstance(each["Action"], str)}
    (worker,) = iam.get_instance_profile(InstanceProfileName="hachimi-worker")["InstanceProfile"]["Roles"]
    assert allowed["iam:PassRole"]["Resource"] == worker["Arn"]
    assert allowed["iam:CreateServiceLinkedRole"]["Condition"]["StringEquals"] == {
        "iam:AWSServiceName": "spot.amazonaws.com"
    }
