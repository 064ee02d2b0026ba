"""Images on a Docker engine, from the real bases. It needs Linux, for the host's network."""

import json
from contextlib import contextmanager

from tests.images.commands import output, run


class Docker:
    # The official vLLM needs a GPU. The image's torch does not, so the embedded engine serves.
    gpu_arguments = ("--engine=embedded",)
    gpu_engine = "embedded"

    def prepare(self, kind):
        """The build pulls its base."""

    def build(self, tag, dockerfile, context, *options):
        index = "--build-arg=PIP_EXTRA_INDEX_URL"
        return run("docker", "build", index, *options, "-t", tag, "-f", dockerfile, context)

    def config(self, image):
        return json.loads(output("docker", "image", "inspect", image))[0]["Config"]

    def output(self, image, program, *arguments):
        return output("docker", "run", "--rm", f"--entrypoint={program}", image, *arguments)

    def close(self):
        """Docker's cache is the user's to prune."""

    @contextmanager
    def volume(self, image):
        name = output("docker", "volume", "create").strip()
        try:
            yield name
        finally:
            output("docker", "volume", "rm", name)

    @contextmanager
    def start(self, image, arguments, env, volume, network):
        options = [f"--network={network}", f"--volume={volume}:/cache"]
        options += [f"--env={name}={value}" for name, value in env.items()]
        name = output("docker", "run", "--detach", *options, image, *arguments).strip()
        try:
            yield Container(name)
        finally:
            output("docker", "rm", "--force", name)


class Container:
    def __init__(self, name):
        self.name = name

    def log(self):
        return run("docker", "logs", self.name).stdout

    def is_running(self):
        return json.loads(output("docker", "inspect", self.name))[0]["State"]["Running"]

    def exec(self, *command):
        return run("docker", "exec", self.name, *command)

    def stop(self):
        output("docker", "stop", "-t", "60", self.name)
        return int(output("docker", "wait", self.name))
