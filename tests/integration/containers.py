"""Builds and runs images with buildah, which needs no daemon and no image registry."""

import ast
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


class Buildah:
    """buildah, with all its images and containers in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [
            *("buildah", "--storage-driver=overlay"),
            *(f"--root={folder / 'storage'}", f"--runroot={folder / 'state'}"),
        ]
        self.pip_settings = _pip_settings()

    def __call__(self, *arguments):
        """Runs buildah, and returns its stdout."""
        result = subprocess.run([*self.command, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def remove_everything(self):
        self("rm", "--all")
        self("rmi", "--all", "--force")
        subprocess.run(["umount", "--quiet", self.folder / "storage/overlay"])

    def make_base(self):
        """Returns an image like python:3.11-slim: Debian with Python and pip, and no compiler."""
        archive = self.folder / "base.tar"
        packages = "--include=python3,python3-pip,ca-certificates"
        unlock_pip = '--customize-hook=rm "$1"/usr/lib/python3.11/EXTERNALLY-MANAGED'
        options = ["--quiet", "--variant=apt", packages, unlock_pip]
        subprocess.run(["mmdebstrap", *options, "bookworm", archive], check=True)
        settings = "".join(f"{key} = {value}\n" for key, value in self.pip_settings.items())
        (pip_config := self.folder / "pip.conf").write_text(f"[global]\n{settings}")
        image = self.extend("scratch", {"/": archive, "/etc/pip.conf": pip_config})
        archive.unlink()
        return image

    def extend(self, image, files):
        """Returns a new image with `files`, which maps a path in it to a file or an archive."""
        with self.container(image) as container:
            for target, source in files.items():
                self("add", container, source, target)
            return self("commit", "--quiet", container)

    def build(self, context, **arguments):
        """Builds the Dockerfile in `context` with the layer cache, and returns the image."""
        paths = " ".join(self.pip_settings.get(key, "") for key in ("cert", "find-links")).split()
        id_file = self.folder / "image-id"
        self(
            *("build", "--layers", "--pull-never", "--isolation=chroot", f"--iidfile={id_file}"),
            *(f"--volume={path}:{path}:ro" for path in paths if Path(path).exists()),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            context,
        )
        return id_file.read_text().removeprefix("sha256:")

    def inspect(self, image):
        """Returns an image's OCI description."""
        return json.loads(self("inspect", "--type=image", image))["OCIv1"]

    @contextmanager
    def container(self, image):
        name = self("from", "--pull-never", image)
        try:
            yield name
        finally:
            self("rm", name)

    @contextmanager
    def start(self, image, *arguments, options=(), entrypoint=None, **streams):
        """Starts a new container as `docker run` does, and yields buildah's process.

        `buildah run` ignores an image's entry point, so it is read from the image.
        """
        entrypoint = entrypoint or self.inspect(image)["config"]["Entrypoint"]
        inherited = ("OMP_NUM_THREADS", "WANDB_MODE", "WANDB_ERROR_REPORTING")
        variables = [f"--env={name}={os.environ[name]}" for name in inherited]
        options = ["--isolation=chroot", *variables, *options]
        with self.container(image) as container:
            command = [*self.command, "run", *options, container, "--", *entrypoint, *arguments]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams) as process:
                try:
                    yield process
                finally:
                    _kill_tree(process)

    def run(self, image, *arguments, **options):
        """Runs a new container, checks that it succeeds, and returns its stdout and stderr."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self.start(image, *arguments, **options, **pipes) as process:
            out, err = process.communicate(timeout=900)
        assert process.returncode == 0, out + err
        return out, err


def _kill_tree(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()


def _pip_settings():
    """Returns the settings with which pip reaches its packages on this machine."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = {}
    for line in sorted(listed.splitlines(), key=lambda line: line.startswith(":env:")):
        name, _, value = line.partition("=")
        if (key := name.partition(".")[2]) in ("index-url", "find-links", "cert", "trusted-host"):
            settings[key] = " ".join(ast.literal_eval(value).split())
    return settings
