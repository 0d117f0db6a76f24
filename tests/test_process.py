"""What needs a process of its own: imports, the environment and memory limits."""

import sys

import pytest

import hashbag as hb
from tests.support import run_python


@pytest.fixture(scope="module")
def out_of_memory():
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on address space")
    return run_python("-m", "tests.out_of_memory")


@pytest.mark.parametrize("operation", ["step", "write", "load", "plan", "output", "create"])
def test_running_out_of_memory_raises_and_leaves_the_tables_usable(out_of_memory, operation):
    outcomes = dict(line.split(" ", 1) for line in out_of_memory.stdout.splitlines())
    assert outcomes.get(operation) == "ok", out_of_memory.stderr


def test_importing_loads_no_package_of_the_command_line_nor_torchrec():
    result = run_python("-c", "import sys, hashbag; print(*sys.modules)")
    loaded = set(result.stdout.split())
    assert "hashbag" in loaded, result.stderr
    assert not loaded & {"pyarrow", "typer", "rich", "torchrec", "matplotlib", "torch._dynamo"}


def test_the_best_instruction_set_is_the_default():
    variants = hb.simd_variants()
    assert "portable" in variants
    best = next(name for name in ("avx512", "avx2", "portable") if name in variants)
    script = "import os; os.environ.pop('HASHBAG_SIMD', None); import hashbag; print(hashbag.simd())"
    assert run_python("-c", script).stdout.strip() == best


def test_the_environment_forces_an_instruction_set():
    result = run_python("-c", "import hashbag; print(hashbag.simd())", HASHBAG_SIMD="portable")
    assert result.stdout.strip() == "portable"


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    result = run_python("-c", "import hashbag; hashbag.simd()", HASHBAG_SIMD="mmx")
    assert result.returncode == 1
    assert "mmx" in result.stderr
    assert "portable" in result.stderr


def test_switching_the_instruction_set_shows(simd):
    assert hb.simd() == simd
