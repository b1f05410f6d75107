"""The Dockerfile's instructions, run in a new virtual environment instead of a container."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest
from support import send_request

import cutline

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"


def run_instructions(export, image_directory, environment):
    """Apply the build instructions, and return the argument of each of the others."""
    arguments = {}
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        instruction, _, argument = line.partition(" ")
        if instruction == "ENV":
            environment |= dict(word.split("=") for word in argument.split())
        elif instruction == "RUN":
            subprocess.run(shlex.split(argument), cwd=image_directory, env=environment, check=True)
        elif instruction == "COPY":
            *sources, target = (word for word in argument.split() if not word.startswith("--"))
            for source in (ROOT / Template(name).substitute(EXPORT=export) for name in sources):
                (image_directory / target).mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, image_directory / target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, image_directory / target)
        else:
            arguments[instruction] = argument
    return arguments


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="the image is Linux")
def test_dockerfile_serves_an_export_without_torch(tmp_path):
    export = cutline.export(STORED / "v2" / "model", tmp_path / "export", precision="float").folder
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    environment = os.environ | {"PATH": str(tmp_path / "venv" / "bin"), "PYTHONPATH": ""}
    arguments = run_instructions(export, tmp_path / "app", environment)
    environment |= {"CUTLINE_API_KEY": "secret", "CUTLINE_CACHE": str(tmp_path / "cache")}
    options = {"cwd": tmp_path / "app", "env": environment, "text": True}
    assert "torch" not in subprocess.check_output(["pip", "list"], **options)

    image = min((STORED / "v1" / "cards").glob("*.jpg"))
    command = [*json.loads(arguments["ENTRYPOINT"]), "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as server:
        try:
            url = server.stderr.readline().split()[-1]
            port = url.rpartition(":")[2]
            health_check = arguments["HEALTHCHECK"].partition("CMD")[2].replace("8000", port)
            subprocess.run(json.loads(health_check), check=True, **options)
            headers = {"Authorization": "Bearer secret"}
            response = send_request(f"{url}/caption", body=image.read_bytes(), headers=headers)
        finally:
            server.send_signal(signal.SIGINT)
    assert response.json()[0]["generated_text"] == cutline.load(export).caption(image)
