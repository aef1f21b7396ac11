"""Builds and runs saved C++ folders."""

import subprocess

STRICT = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"


def run(*command, cwd=None, status=0):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == status, (result.stdout + result.stderr)[-4000:]
    return result.stdout + result.stderr


def build(folder, *options, source=".", variants=False, launcher=()):
    """Into `folder/build`. Variants are the default for users, but take three compilations."""
    settings = [] if variants else ["-DJAXTRANS_VARIANTS=OFF"]
    run(*launcher, "cmake", "-S", source, "-B", "build", *settings, *options, cwd=folder)
    return run("cmake", "--build", "build", cwd=folder)


def passed_tests(folder):
    output = run("ctest", "--test-dir", "build", "--output-on-failure", "--no-tests=error", cwd=folder)
    return output.count(" Passed ")
