import os
import socket
import stat
import subprocess
from pathlib import Path

import psutil
from jobs import COMMANDS, COMPARED_TRAINING, ENDLESS_TRAINING, descendants, launch, running, survivors


def test_it_listens_only_where_it_was_told_and_keeps_its_secret_private(daemon):
    node = daemon()
    listening = [c.laddr for c in psutil.Process(node.pid).net_connections() if c.status == psutil.CONN_LISTEN]
    assert node.address in [f"{ip}:{port}" for ip, port in listening]
    assert {ip for ip, _ in listening} == {"127.0.0.1"}
    secret = Path(os.environ["XDG_CONFIG_HOME"], "meshwright", "secret")
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600


def test_a_taken_port_is_named(daemon):
    address = daemon().address
    second = subprocess.run([COMMANDS / "meshwrightd", "--listen", address], capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert f"cannot listen on {address}: Address already in use" in second.stderr


def test_strangers_are_refused_and_do_no_harm(daemon, script, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("not the default secret")
    node = daemon("--secret-file", secret)
    with socket.create_connection(node.address.split(":")) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        refused = launch("--nodes", node.address, script("print('ran')"))
    assert (refused.code, refused.out) == (1, "")
    assert f"node {node.address}: wrong secret" in refused.err
    assert launch("--nodes", node.address, "--secret-file", secret, script("print('ran')")).succeeded().out == "ran\n"


def test_daemons_serve_the_next_job_after_a_launcher_is_killed(daemon, script):
    nodes = daemon(), daemon()
    options = "--nodes", ",".join(node.address for node in nodes), "--devices-per-node", 2, "--set", "parallel.data=4"
    with running(*options, script(ENDLESS_TRAINING)):
        workers = descendants(nodes[0]) + descendants(nodes[1])
    assert len(workers) == 4
    assert survivors(workers) == []
    assert float(launch(*options, script(COMPARED_TRAINING)).succeeded().out) < 1e-12


def test_workers_get_their_threads_and_only_the_tuning_variables(daemon, script):
    node = daemon()
    settings = "cluster.threads_per_device=3", "env.OMP_WAIT_POLICY=passive", "env.API_TOKEN=private"
    with running("--nodes", node.address, *(f"--set={s}" for s in settings), script(ENDLESS_TRAINING)):
        environment = descendants(node)[0].environ()
    assert (environment["OMP_NUM_THREADS"], environment["OMP_WAIT_POLICY"]) == ("3", "passive")
    assert "API_TOKEN" not in environment
