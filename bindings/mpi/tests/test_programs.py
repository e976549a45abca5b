"""Other people's programs, as Debian and PyPI have built them."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import HERE, fetched, job

SCALAPACK = next(Path("/usr/lib").glob("*/scalapack/mpich-tests"), Path("scalapack-mpi-test is missing"))
SCENE = """BEGIN_SCENE RESOLUTION 200 150
CAMERA ZOOM 1 ASPECTRATIO 1 ANTIALIASING 0 RAYDEPTH 4 CENTER 0 0 -4 VIEWDIR 0 0 1 UPDIR 0 1 0 END_CAMERA
LIGHT CENTER 4 4 -5 RAD 0.1 COLOR 1 1 1
SPHERE CENTER 0 0 0 RAD 1 TEXTURE AMBIENT 0.1 DIFFUSE 0.8 SPECULAR 0.2 OPACITY 1 COLOR 1 0.4 0.2 TEXFUNC 0
END_SCENE
"""


@pytest.mark.parametrize("ranks", os.environ.get("MPI_TEST_RANKS", "2").split())
def test_mpi4py_passes_its_own_suite(ranks):
    output = job(ranks, sys.executable, HERE / "mpi4py_suite.py", cwd=fetched("mpi4py/test"), timeout=3000)
    print(output)
    assert min(int(count) for count in re.findall(r"^Ran (\d+) tests", output, re.MULTILINE)) > 1500


@pytest.mark.parametrize("options", [[], ["-a"], ["-S"]])
def test_netpipe_finds_every_size_intact(tmp_path, options):
    output = job(2, "NPmpich2", "-i", "-n", 3, *options, cwd=tmp_path)
    assert output.count("Integrity check passed") > 40 and "fail" not in output


def test_tachyon_draws_the_same_picture_on_any_number_of_ranks(tmp_path):
    (tmp_path / "scene.dat").write_text(SCENE)
    (tmp_path / "libtachyon.so.0").symlink_to(next(Path("/usr/lib").glob("*/libtachyon-mpich.so.0")))
    for ranks in 1, 2, 5:
        command = ["tachyon-nox", "scene.dat", "-format", "PPM", "-o", f"{ranks}.ppm"]
        job(ranks, *command, cwd=tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    (picture,) = {(tmp_path / f"{ranks}.ppm").read_bytes() for ranks in (1, 2, 5)}
    assert len(set(picture)) > 100


def test_scalapack_factors_its_matrices(tmp_path):
    shutil.copy(SCALAPACK / "LU.dat", tmp_path)
    output = job(4, SCALAPACK / "xdlu", cwd=tmp_path, OPENBLAS_NUM_THREADS="1")
    assert re.search(
        r"240 tests completed and passed residual checks.\s+0 tests completed and failed", output
    )


@pytest.mark.skipif("MPI_TEST_PROFILE" not in os.environ, reason="it needs minutes without optimisation")
@pytest.mark.parametrize("tester", ["xCbtest", "xFbtest"])
def test_the_blacs_testers_pass(tmp_path, tester):
    for settings in (SCALAPACK / "BLACS").glob("*.dat"):
        shutil.copy(settings, tmp_path)
    # The last test is of an abort.
    output = job(4, SCALAPACK / "BLACS" / tester, cwd=tmp_path, status=255)
    assert len(re.findall(r" 0 FAILED|PASSED ALL", output)) >= 20 and not re.search(
        r"[1-9]\d* FAILED", output
    )
