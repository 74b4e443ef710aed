"""The conformance suite on MPI and on a double of NCCL. test_rdma.py and the GPU tests run it on the others."""

import platform
import subprocess

import pytest
from jobs import BUILD, LIMIT_S, assert_conforms, words_of


def run(program, *args, prefix=()):
    command = words_of(*prefix, BUILD / "bin" / program, *args)
    return subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S)


@pytest.mark.parametrize(("ranks", "carrier"), [(1, "vader"), (4, "vader"), (3, "tcp")])
def test_mpi_passes_the_conformance_suite(ranks, carrier):
    settings = "OMPI_MCA_pml=ob1", f"OMPI_MCA_btl=self,{carrier}", "OMPI_MCA_btl_tcp_if_include=lo"
    assert_conforms(run("conformance", ranks, "mpi", prefix=("env", *settings)))


def test_mpi_carries_a_message_of_more_than_2_gib():
    done = run("conformance", 2, "huge", prefix=("env", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader"))
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[1]) > 2 << 30


@pytest.mark.skipif(not (BUILD / "bin" / "thread_tests").exists(), reason="PyTorch has no CUDA, and so no nccl.h")
def test_the_executor_and_the_nccl_back_end_pass_under_thread_sanitizer():
    # ThreadSanitizer cannot place its shadow memory among widely randomised addresses.
    done = run("thread_tests", prefix=("setarch", platform.machine(), "-R"))
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:12000]
    assert "[  PASSED  ] 4 tests" in done.stdout
