import json
import os
import subprocess
import sys

import pytest
from jobs import launch

SURROUNDINGS = """
import json, os, sys
print(json.dumps([__name__, __file__, sys.argv, sys.path, os.getcwd(), sys.stdin.read(), "torch" in sys.modules]))
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_script_sees_what_it_would_under_plain_python(script, tmp_path, target):
    script(SURROUNDINGS)
    words = [*target, "--nodes", "9", "1e-4", "no", "010", "", "--", "-h"]
    plain = subprocess.run([sys.executable, *words], cwd=tmp_path, input="typed", capture_output=True, text=True)
    launched = launch(*words, cwd=tmp_path, input="typed")
    assert (launched.code, launched.out, launched.err) == (7, plain.stdout, "")


def test_a_job_file_gives_the_script_its_arguments_and_environment(script, tmp_path):
    script("import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['MODE'], os.environ.get('RANK')]))")
    job = "\ufeffscript: train.py\n\nargs: [--lr, 1e-4, no, 010]\nenv: {MODE: off}\ncluster:\n  nodes: 3\n"
    (tmp_path / "job.yaml").write_bytes(job.replace("\n", "\r\n").encode())
    options = "--set", "cluster.nodes=2", "--nproc-per-node=2"
    outcome = launch(*options, tmp_path / "job.yaml", "more", env=os.environ | {"RANK": "3"}).succeeded()
    assert json.loads(outcome.out) == [["--lr", "1e-4", "no", "010", "more"], "off", None]
    assert [rank["rank"] for rank in outcome.report["ranks"]] == [0, 1, 2, 3]
    assert len({rank["node"] for rank in outcome.report["ranks"]}) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("job.yaml", "job.yaml:3: unknown key 'cluster.node'. The nearest valid key is 'cluster.nodes'."),
        ("missing.yaml", "cannot read the job file missing.yaml"),
        ("missing.py", "the script missing.py does not exist"),
        ("", "nothing to launch"),
        ("--nodse 2 train.py", "--nodse"),
        ("--nodes 0 train.py", "--nodes: cluster.nodes is '0'"),
        ("--nodes a:port train.py", "the port in 'a:port'"),
        ("--set parallel.data train.py", "--set takes KEY=VALUE"),
        ("--nodes 2 --set parallel.data=3 train.py", "parallel.data (3) does not divide the cluster's 2 ranks"),
        ("--secret-file missing train.py", "cannot read the secret file missing"),
        ("--set cluster.interface=missing0 train.py", "no such network interface"),
    ],
)
def test_a_mistake_is_named_before_the_script_starts(script, tmp_path, words, message):
    script("print('started')")
    script("script: train.py\ncluster:\n  node: 2\n", "job.yaml")
    outcome = launch(*words.split(), cwd=tmp_path)
    assert outcome.code != 0 and outcome.out == ""
    assert message in outcome.err


def test_a_python_that_was_not_launched_is_left_alone():
    text = "import sys, torch; assert not hasattr(torch, 'mesh') and 'meshwright._recorder' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", text]).returncode == 0
