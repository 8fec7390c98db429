"""The Docker engine, and the images that the tests share.

Everything that a run makes bears its label, which is how remove_everything finds
it. Images and containers inherit the label from the base image.
"""

import functools
import os
import pathlib
import secrets
import shutil
import subprocess
import tempfile
import time

SOURCE = pathlib.Path(__file__).resolve().parents[2]
BUILD = pathlib.Path(os.environ["MUSTER_BIN"]).resolve().parent
RUN = f"muster-test-{secrets.token_hex(4)}"
LABEL = f"muster.test={RUN}"
# Seconds after which something that should happen counts as a hang.
PATIENCE = 60
BUILD_PATIENCE = 600


def run(*words, status=0, timeout=PATIENCE, stdin="", env=None):
    """Returns what the command printed. A `status` of None takes any."""
    done = subprocess.run(
        [str(word) for word in words],
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | (env or {}),
        text=True,
        timeout=timeout,
    )
    if status not in (None, done.returncode):
        raise AssertionError(f"{done.args} gave {done.returncode}:\n{done.stdout}")
    return done.stdout.strip()


def docker(*words, **options):
    return run("docker", *words, **options)


def inspect(thing, template):
    return docker("inspect", "--format", "{{" + template + "}}", thing)


def until(condition, what):
    """Returns the first true result of the condition."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited in vain for {what}.")
        time.sleep(0.05)
    return result


def create(kind):
    """Makes a network or a volume, and returns its name."""
    name = f"{RUN}-{secrets.token_hex(4)}"
    docker(kind, "create", "--label", LABEL, name)
    return name


def _build(name, *words, **options):
    image = f"{RUN}:{name}"
    docker(
        "build", "--force-rm", "-t", image, *words, timeout=BUILD_PATIENCE, **options
    )
    return image


def package(name):
    """The path of a package, from the repository's root."""
    version = os.environ["MUSTER_VERSION"]
    (path,) = (BUILD / "dist").glob(f"{name}_{version}_*.deb")
    return path.relative_to(SOURCE)


@functools.cache
def base_image():
    """Of this machine's release, since the package is."""
    if given := os.environ.get("MUSTER_TEST_BASE_IMAGE"):
        return _build("base", "-", stdin=f"FROM {given}\nLABEL {LABEL}")
    image = f"{RUN}:base"
    bootstrap = SOURCE / "deploy/docker/bootstrap-base"
    run(bootstrap, image, "--change", f"LABEL {LABEL}", timeout=BUILD_PATIENCE)
    return image


def build_arguments():
    return {"BASE_IMAGE": base_image(), "PACKAGE": str(package("muster"))}


@functools.cache
def muster_image():
    flags = [f"--build-arg={name}={value}" for name, value in build_arguments().items()]
    return _build("muster", *flags, "-f", SOURCE / "deploy/docker/Dockerfile", SOURCE)


@functools.cache
def replica_image():
    """The muster image, with test_replica and the cluster file of three workers."""
    with tempfile.TemporaryDirectory() as context:
        for path in BUILD / "tests/test_replica", SOURCE / "deploy/docker/cluster.yaml":
            pathlib.Path(shutil.copy(path, context)).chmod(0o755)
        pathlib.Path(context, "Dockerfile").write_text(
            f"FROM {muster_image()}\n"
            "COPY test_replica /usr/bin/\n"
            "COPY cluster.yaml /etc/muster/\n"
        )
        return _build("replica", context)


def _ours(kind):
    everything = ["--all"] if kind in ("container", "image") else []
    return [
        found
        # Compose's project has the run's name.
        for label in (LABEL, f"com.docker.compose.project={RUN}")
        for found in docker(kind, "ls", "-q", *everything, f"-f=label={label}").split()
    ]


def remove(*kinds):
    """Removes all of these kinds that this run has made, and fails if it cannot."""
    for kind in kinds:
        force = ["--force"] if kind in ("container", "image") else []
        if found := _ours(kind):
            # An image takes its parents along, which are then not found.
            said = docker(kind, "rm", *force, *dict.fromkeys(found), status=None)
            if left := _ours(kind):
                raise AssertionError(f"Cannot remove the {kind}s {left}:\n{said}")


def remove_everything():
    remove("container", "network", "volume", "image")
