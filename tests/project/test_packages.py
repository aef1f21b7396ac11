"""Saved folders through pip and `cmake --install`."""

import shutil
import subprocess
import venv

import jax.numpy as jnp
import pytest
from support.agreement import normal

import jaxtrans

pytestmark = pytest.mark.toolchains

WEIGHTS = normal(2, 9000)


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def network(params, x):
    for layer in params["layers"]:
        x = x * layer["w"] + layer["int"]
    return {"y": x * params["0"][0], "total": jnp.sin(x @ WEIGHTS).max() < 2}


def save(folder, target, suffix=""):
    params = {"layers": [{"w": normal(2), "int": 1.0}] * 2, "0": (1.0, None, 2)}
    jaxtrans.transpile(network, params, normal(2), target=target, name=f"network{suffix}").save(folder, example=False)


def test_wheels_need_no_jax(tmp_path):
    table = normal(20_000)
    for folder, target, name in [("pure", "numpy", "first"), ("pure", "numpy", "second"), ("mixed", "numpy", "third")]:
        jaxtrans.transpile(lambda i: jnp.take(table, i), 1, target=target, name=name).save(tmp_path / folder)
    jaxtrans.transpile(lambda i: jnp.take(table, i), 1, target="cpp", name="fourth").save(tmp_path / "mixed")
    venv.create(tmp_path / "bare", with_pip=True)
    python = tmp_path / "bare" / "bin" / "python"
    run(python, "-m", "pip", "wheel", "--no-deps", "./pure", cwd=tmp_path)
    (wheel,) = tmp_path.glob("first-*-none-any.whl")
    run(python, "-m", "pip", "install", wheel, "./mixed", cwd=tmp_path)
    for folder in ("pure", "mixed"):
        shutil.rmtree(tmp_path / folder)
    script = "for name in 'first second third fourth'.split(): print(getattr(__import__(name), name)(19_999))"
    assert run(python, "-c", script, cwd=tmp_path).split() == [str(table[-1])] * 4
    assert "jax" not in run(python, "-m", "pip", "list", cwd=tmp_path)


CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include "network_structs.h"
#include "network_weights.h"
#include "network_2_structs.h"

int main(void) {
  const float w[NETWORK_PARAMS_LAYERS_0_W_SIZE] = {2, 3}, x[NETWORK_X_SHAPE_0] = {1, 1};
  float y[NETWORK_RESULT_Y_SIZE];
  bool total = false;
  const network_params_tree params = {.item_0 = {.item_0 = 10}, .layers = {{.w = w, .int_2 = 1}, {.w = w}}};
  const network_result_tree result = {.y = y, .total = &total};
  int status = network_structs(&params, x, &result, network_weights(), malloc(network_workspace_bytes()));
  printf("%d %g %g %d %d", status, y[0], y[1], total, network_2_weights_bytes() > 0);
}
"""


@pytest.mark.parametrize("packages", [["network", "network_2"], ["both"]])
def test_an_installed_library_is_found_and_called_with_structs(packages, tmp_path):
    for suffix in ("", "_2"):
        save(tmp_path / "saved", "cpp", suffix)
    run("cmake", "-B", "build", *["-DJAXTRANS_LIBRARY=both"] * (packages == ["both"]), cwd=tmp_path / "saved")
    run("cmake", "--build", "build", cwd=tmp_path / "saved")
    run("cmake", "--install", "build", "--prefix", tmp_path / "prefix", cwd=tmp_path / "saved")
    shutil.rmtree(tmp_path / "saved")
    (tmp_path / "main.c").write_text(CALLER)
    uses = "".join(f"find_package({x} REQUIRED)\ntarget_link_libraries(app PRIVATE {x}::{x})\n" for x in packages)
    project = "cmake_minimum_required(VERSION 3.21)\nproject(app C)\nadd_executable(app main.c)\n"
    (tmp_path / "CMakeLists.txt").write_text(project + uses)
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", "-DCMAKE_C_FLAGS=-Wall -Werror", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build" / "app", cwd=tmp_path) == "0 60 120 1 1"
