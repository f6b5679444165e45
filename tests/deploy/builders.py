"""Two ways to build the image and run it with a read-only root and a volume: Docker, and buildah with no engine."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.deploy.support import ROOT, output_of

IMAGE = "opserve-test"


class Docker:
    def __init__(self, folder):
        self._name = f"{IMAGE}-{os.getpid()}"

    def build(self, *flags):
        output_of("docker", "build", "--tag", IMAGE, *flags, ROOT)
        self.config = json.loads(output_of("docker", "image", "inspect", IMAGE))[0]["Config"]

    def shell(self, script):
        return output_of("docker", "run", "--rm", "--read-only", "--user", 0, "--entrypoint", "sh", IMAGE, "-c", script)

    def start(self, port, env, log):
        flags = ["--name", self._name, "--publish", f"127.0.0.1:{port}:{port}", "--volume", f"{self._name}:/data"]
        command = ["docker", "run", "--rm", "--read-only", "--cap-drop", "ALL", *flags, *_variables(env), IMAGE]
        return subprocess.Popen(command, stdout=log, stderr=log)

    def beside(self, command, env):
        """The exit code of a command in the running container."""
        return subprocess.run(["docker", "exec", self._name, *command], capture_output=True).returncode

    def terminate(self, pid):
        output_of("docker", "kill", "--signal", "TERM", self._name)

    def close(self):
        subprocess.run(["docker", "rm", "--force", self._name], capture_output=True)
        subprocess.run(["docker", "volume", "rm", self._name], capture_output=True)


class Buildah:
    """Needs root. It pulls nothing: the base image is made from the mirror that apt uses."""

    def __init__(self, folder):
        self._folder = folder
        self._buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/storage", f"--runroot={folder}/run"]
        self._volume = folder / "volume"

    def _do(self, *arguments):
        return output_of(*self._buildah, *arguments)

    def _make_base(self):
        base = next(line.split()[1] for line in (ROOT / "Dockerfile").read_text().splitlines() if line[:4] == "FROM")
        suite = base.partition(":")[2].removesuffix("-slim")
        mirror = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
        container = self._do("from", "scratch")
        root = Path(self._do("mount", container))
        output_of("debootstrap", "--variant=minbase", suite, root, mirror)
        # What Debian leaves out of its slim images.
        output_of("sh", "-c", "rm -r var/cache/apt/* var/lib/apt/lists/* usr/share/doc/* usr/share/locale/*", cwd=root)
        self._do("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self._do("commit", "--rm", container, base)

    def build(self, *flags):
        self._make_base()
        # pip trusts what the host does, as behind a company's proxy.
        (self._folder / "pip.conf").write_text("[global]\ncert = /etc/host-ca.crt\n")
        trust = [
            f"-v={self._folder}/pip.conf:/etc/pip.conf:ro",
            "-v=/etc/ssl/certs/ca-certificates.crt:/etc/host-ca.crt:ro",
        ]
        self._do("build", "--isolation=chroot", "--pull-never", "--format=docker", "-t", IMAGE, *trust, *flags, ROOT)
        self.config = json.loads(self._do("inspect", "--type", "image", IMAGE))["Docker"]["config"]
        self._container = self._do("from", "--pull-never", IMAGE)
        self._root = Path(self._do("mount", self._container))
        for name in ("hostname", "hosts", "resolv.conf"):  # buildah mounts these, and /etc will be read-only
            (self._root / "etc" / name).touch()
        output_of("cp", "--archive", self._root / "data", self._volume)  # as Docker fills a new volume

    def _run(self, command, env):
        # `buildah run` has no --read-only, so each folder is mounted over itself.
        folders = [path for path in self._root.iterdir() if path.is_dir() and not path.is_symlink()]
        buildahs_own = ("dev", "proc", "run", "sys")
        mounts = [f"-v={path}:/{path.name}:ro" for path in folders if path.name not in ("data", *buildahs_own)]
        # It shares the host's network.
        flags = [*mounts, f"-v={self._volume}:/data", *_variables(env | {"OPSERVE_HOST": "127.0.0.1"})]
        return [*self._buildah, "run", "--isolation=chroot", *flags, self._container, *command]

    def shell(self, script):
        return self._do("run", "--isolation=chroot", "--user=0", self._container, "sh", "-c", script)

    def start(self, port, env, log):
        command = self._run(self.config["Entrypoint"] + self.config["Cmd"], env)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def beside(self, command, env):
        return subprocess.run(self._run(command, env), capture_output=True).returncode

    def terminate(self, pid):
        os.kill(pid, signal.SIGTERM)  # a chroot shares the host's process ids

    def close(self):
        shutil.rmtree(self._folder)


def _variables(env):
    return [f"--env={name}={value}" for name, value in env.items()]
