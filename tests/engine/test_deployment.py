"""The files in deploy/. No test has Docker or a cluster, so their commands run here, on the loopback address."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import requires, version

import pytest
import yaml

import rig
from rig.models.checkpoints import SMOL
from rig.servers import PROGRAMS, answering, free_port, samples_of

DEPLOY = rig.CLONE / "deploy"


def resources(name):
    return list(yaml.safe_load_all((DEPLOY / name).read_bytes()))


def containers(name):
    pods = [resource["spec"]["template"] for resource in resources(name) if "template" in resource["spec"]]
    return {container["name"]: container for pod in pods for container in pod["spec"]["containers"]}


def test_files_name_this_release_and_its_requirements():
    images = {container["image"] for name in ("server.yaml", "pools.yaml") for container in containers(name).values()}
    assert images == {f"vllm-snug:{version('vllm-snug')}"}
    bounded = {line.partition(";")[0] for line in requires("vllm-snug") if re.match("pyarrow|vllm-router", line)}
    assert set(re.findall(r"'([\w-]+>=[\d.]+)'", (DEPLOY / "install.sh").read_text())) == bounded


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in DEPLOY.glob("*.yaml")))
def test_manifest_follows_kubernetes_schema(name):
    import kubernetes_validate

    for resource in resources(name):
        assert kubernetes_validate.validate(resource, "1.32", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resource | {"spec": resource["spec"] | {"replica": 1}}, "1.32", strict=True)


@pytest.fixture
def install(tmp_path):
    """Runs the Dockerfile's step in a new environment, which sees this one's packages as the image's."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "image"], check=True)
    (packages,) = (tmp_path / "image").glob("lib/*/site-packages")
    (packages / "image.pth").write_text(sysconfig.get_path("purelib"))
    for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split():
        if line.startswith("!"):  # What the build is given of the clone.
            source, target = rig.CLONE / line[1:], tmp_path / "clone" / line[1:]
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    ((mount, step),) = re.findall(r"^RUN --mount=\S*target=([^,]+)\S* (.*)$", (DEPLOY / "Dockerfile").read_text(), re.M)
    variables = os.environ | {"PATH": f"{tmp_path}/image/bin:{os.environ['PATH']}"}

    def run():
        command = step.replace(mount, str(tmp_path / "clone"))
        return subprocess.run(command, shell=True, env=variables, cwd=tmp_path, capture_output=True, text=True)

    return packages, run


def distributions_in(packages):
    return {path.name.partition("-")[0] for path in packages.glob("*.dist-info")} - {"pip", "setuptools"}


@pytest.mark.slow
def test_installation_adds_snug_and_leaves_vllm_alone(install, tmp_path):
    packages, run = install
    result = run()
    assert result.returncode == 0, result.stderr
    assert distributions_in(packages) == {"vllm_snug"}
    printed = subprocess.check_output([tmp_path / "image/bin/snug", "--version"], text=True)
    assert printed == f"snug {version('vllm-snug')}, vLLM {version('vllm')}\n"


@pytest.mark.slow
def test_installation_beside_an_older_vllm_fails_and_does_not_upgrade_it(install):
    packages, run = install
    (packages / "vllm-0.30.0.dist-info").mkdir()
    (packages / "vllm-0.30.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 0.30.0\n")
    result = run()
    assert result.returncode == 1
    assert "but vLLM 0.30.0 is installed" in result.stderr
    assert distributions_in(packages) == {"vllm"}


@contextlib.contextmanager
def running(container, folder, ports):
    """As Kubernetes would, but each address, port, model and folder is one that a test may use."""
    own_values = {"POD_IP": "127.0.0.1", "MODEL": SMOL, "SNUG_POOL_SECRET": "a secret of 16 characters"}
    own_values |= {"VLLM_NIXL_SIDE_CHANNEL_PORT": free_port(), "VLLM_CACHE_ROOT": str(folder), "UCX_NET_DEVICES": "lo"}
    variables = {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    for variable in container["env"]:
        name = variable["name"]
        if name != "HF_HOME":
            variables[name] = own_values.get(name) or expanded(variable["value"])
    program, *arguments = map(expanded, container["command"])
    substitutes = {"--port=8000": f"--port={ports[container['name']]}", "29000": free_port()}
    for role in ports.keys() & {"prefill", "decode"}:
        substitutes[f"snug-{role}-0.snug-pools:8000"] = f"127.0.0.1:{ports[role]}"
    for theirs, ours in substitutes.items():
        arguments = [argument.replace(theirs, ours) for argument in arguments]
    log = folder / f"{container['name']}.log"
    health = container["readinessProbe"]["httpGet"]["path"]
    with answering([PROGRAMS / program, *arguments], ports[container["name"]], health, log, **variables) as client:
        yield client


def ask(client):
    question = [{"role": "user", "content": "What is the capital of France? Answer in a sentence. " * 12}]
    reply = client.chat.completions.create(model=SMOL, messages=question, temperature=0, max_tokens=16)
    return reply.choices[0].message.content


@pytest.mark.slow
def test_servers_command_serves(tmp_path):
    with running(containers("server.yaml")["server"], tmp_path, {"server": free_port()}) as client:
        assert "Paris" in ask(client)


@pytest.mark.slow
def test_pools_commands_hand_a_prompt_over(tmp_path):
    by_name = containers("pools.yaml")
    ports = {name: free_port() for name in by_name}
    with contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(running(by_name[name], tmp_path, ports)) for name in by_name}
        assert "Paris" in ask(clients["router"])
        samples = samples_of(clients["decode"].base_url)
    assert sum(sample.value for sample in samples if sample.name == "vllm:snug_handoff_pages_verified_total") >= 2
