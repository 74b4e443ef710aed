"""A daemon that serves job after job."""

import contextlib
import hashlib
import re
import signal
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
from jobs import COMPARED_TRAINING, LONG, descendants, launch, survivors
from watching import ask, eventually, watched

WAITING = "import sys; print('begun', flush=True); sys.stdin.read()"


def jobs_of(nodes):
    return ask("status", "--nodes", nodes, "--json").succeeded().report["nodes"][0]["jobs"]


def test_jobs_wait_their_turn_and_can_be_listed_read_and_cancelled(daemon, script):
    first, second = daemon(), daemon()
    nodes = f"{first.address},{second.address}"
    with contextlib.ExitStack() as stack:
        jobs = []
        for name, order in zip("abcd", (nodes, f"{second.address},{first.address}", nodes, nodes), strict=True):
            jobs.append(stack.enter_context(watched("--nodes", order, script(WAITING, f"{name}.py"))))
            jobs[-1].await_text(*((jobs[-1].out, "begun") if name == "a" else (jobs[-1].err, "waits for the devices")))
        waiting = ask("status", "--nodes", nodes, "--json").succeeded().report["nodes"]
        listed = max((node["jobs"] for node in waiting), key=len)
        assert [(job["title"][-4:], job["state"]) for job in listed] == [
            ("a.py", "running"),
            *((f"{name}.py", "queued") for name in "bcd"),
        ]
        assert listed[0]["pids"][0] in [worker.pid for node in (first, second) for worker in descendants(node)]

        ask("cancel", "--nodes", nodes, listed[2]["id"]).succeeded()
        cancelled = jobs[2].finish()
        assert (cancelled.code, cancelled.out, "the job was cancelled" in cancelled.err) == (1, "", True)
        ask("cancel", "--nodes", nodes, "--json", listed[0]["id"][:8]).succeeded()
        jobs[0].await_text(jobs[0].err, "the job was cancelled")
        jobs[1].await_text(jobs[1].out, "begun")
        assert jobs[3].out.text == ""
        jobs[1].finish().succeeded()
        assert jobs[3].finish().succeeded().out == "begun\n"

    log = ask("logs", "--nodes", nodes, listed[0]["id"]).succeeded().out
    assert (log.count("holds cpu"), log.count("started as node")) == (2, 2)
    assert "cancelled" in log
    assert f"{first.address}: free" in ask("status", "--nodes", nodes).succeeded().out
    assert "has ended already" in ask("cancel", "--nodes", nodes, listed[0]["id"]).err
    assert "know no job 'nope'" in ask("logs", "--nodes", nodes, "nope").err


def test_the_status_of_the_other_nodes_is_shown_when_one_is_down(daemon):
    up, down = daemon(), daemon()
    down.terminate()
    down.wait()
    outcome = ask("status", "--nodes", f"{down.address},{up.address}", "--json")
    assert outcome.code == 1
    assert [node["error"] is None for node in outcome.report["nodes"]] == [False, True]


def test_a_silent_launcher_loses_its_devices(daemon, script):
    node = daemon()
    with watched("--nodes", node.address, "--set", "recovery.timeout=1s", script(WAITING)) as silent:
        silent.await_text(silent.out, "begun")
        workers = descendants(node)
        silent.process.send_signal(signal.SIGSTOP)
        assert launch("--nodes", node.address, script("print('next')", "next.py")).succeeded().out == "next\n"
        assert survivors(workers) == []
        assert "silent for 1 s" in jobs_of(node.address)[0]["state"]


def test_memory_descriptors_and_files_stay_flat(daemon, script, tmp_path):
    node = daemon("--state-dir", tmp_path / "state", "--log-level", "error")
    process, idle, training = psutil.Process(node.pid), script("", "idle.py"), script(COMPARED_TRAINING)

    def serve(index):
        trains = LONG and index % 10 == 0
        launch("--nodes", node.address, training if trains else idle).succeeded()

    def use():
        eventually(lambda: len(list(tmp_path.glob("state/*/*"))) == 1)  # The lock.
        return process.memory_info().rss, process.num_fds(), process.num_threads()

    for index in range(60 if LONG else 5):  # It remembers its last 50 jobs.
        serve(index)
    before = use()
    for index in range(200 if LONG else 20):
        serve(index)
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(serve, range(20)))
    after = use()
    print(f"{before} before, and {after} after")
    assert after[0] - before[0] < 2 << 20
    assert after[1:] == before[1:]
    assert descendants(node) == []


def test_a_killed_daemons_folders_are_swept_by_the_next(daemon, tmp_path):
    killed, living = daemon("--state-dir", tmp_path), daemon("--state-dir", tmp_path)
    killed.kill()
    killed.wait()
    (tmp_path / "meshwright-of-the-users-own").mkdir()
    daemon("--state-dir", tmp_path)
    assert (len(list(tmp_path.iterdir())), living.poll()) == (3, None)


def test_silent_strangers_are_dropped_and_keep_nobody_out(daemon, script):
    node = daemon("--log-level", "error")
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(node.address.split(":"), 30)) for _ in range(300)]
        assert launch("--nodes", node.address, script("print('ran')")).succeeded().out == "ran\n"
        assert {stranger.recv(1) for stranger in strangers} == {b""}


def test_a_client_of_another_protocol_is_told_both_versions(daemon, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("the secret of this test")
    node = daemon("--secret-file", secret)
    # A Hello of protocol 1, which has no fields: the envelope's table, with the union's kind and its empty table.
    envelope = struct.pack("<I5H2xi3xBI2Hi", 16, 10, 12, 0, 7, 8, 12, 1, 8, 4, 4, 4)
    key = hashlib.sha256(secret.read_bytes()).hexdigest()
    command = "openssl", "s_client", "-quiet", "-connect", node.address, "-psk_identity", "meshwright", "-psk", key
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        try:
            client.stdin.write(struct.pack("<QQ", len(envelope), 0) + envelope)
            client.stdin.flush()
            answer = client.stdout.read(struct.unpack("<QQ", client.stdout.read(16))[0])
        finally:
            client.kill()
    assert re.search(rb"the daemon speaks protocol 7 \(Meshwright .*\), but the client speaks protocol 1", answer)
