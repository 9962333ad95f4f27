"""A real Triton server on loopback, from NVIDIA's nvidia-pytriton wheel. It needs no GPU."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
from support.service import eventually, free_ports

WHEEL = "nvidia-pytriton==0.7.0"  # Triton 2.51

# The wheel has a stub for each of these Pythons, which loads it as a shared library.
CAN_RUN = (
    (sys.platform, platform.machine()) == ("linux", "x86_64")
    and sys.version_info < (3, 13)  # NumPy 1 has no wheel for later ones
    and bool(sysconfig.get_config_var("Py_ENABLE_SHARED"))
)


def unpack(folder):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, WHEEL]
    subprocess.run(download, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    root = folder / "pytriton/tritonserver"
    stub = root / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    shutil.copy(stub, root / "backends/python")
    for program in ("bin/tritonserver", f"backends/python/{stub.name}"):
        (root / program).chmod(0o755)


def install(package, environment):
    """A clean virtual environment, with what `specdec package` says that Triton needs."""
    venv.create(environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "-r", "requirements-triton.txt"], cwd=package, check=True)


def is_ready(http, url="/v2/health/ready"):
    try:
        return http.get(url).is_success
    except httpx.ConnectError:
        return False


@contextmanager
def running(unpacked, environment, models, log, *flags):
    """Once its models have loaded. If one fails to, `process` has ended, and `log` says why."""
    root = unpacked / "pytriton/tritonserver"
    http_port, grpc_port, metrics_port = free_ports(3)
    command = [root / "bin/tritonserver", "--backend-directory", root / "backends", "--model-repository", models]
    # Its own default is to listen on every address.
    command += ["--http-address=127.0.0.1", f"--http-port={http_port}"]
    command += ["--metrics-address=127.0.0.1", f"--metrics-port={metrics_port}", "--allow-gpu-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}", *flags]
    # The stub reads no PYTHONPATH. It takes the environment of the first python3 on the PATH.
    variables = {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=os.environ | variables, cwd=log.parent, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=120, trust_env=False) as http,
    ):
        try:
            eventually(lambda: process.poll() is not None or is_ready(http))
            ports = {"http_port": http_port, "grpc_port": grpc_port, "metrics_port": metrics_port}
            yield SimpleNamespace(process=process, http=http, log=log, **ports)
        finally:
            http.close()  # Triton waits for open connections
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
