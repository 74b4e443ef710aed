import psutil
import pytest
from jobs import COMMANDS, COMPARED_TRAINING, ENDLESS_TRAINING, descendants, launch, survivors
from servers import ssh_hosts
from watching import ask, watched

WAITING = "import sys; print('begun', flush=True); sys.stdin.read()"


@pytest.fixture
def cluster(network, tmp_path):
    wires = network(2)
    with ssh_hosts(wires.hosts, tmp_path) as (wires.ssh, wires.servers):
        wires.options = "--nodes", ",".join(host.address for host in wires.hosts), "--set", f"cluster.ssh={wires.ssh}"
        yield wires


def test_a_hostfile_trains_over_ssh_beside_a_standing_daemon(cluster, daemon, script, tmp_path):
    first, second = cluster.hosts
    standing = daemon(listen=f"{first.address}:7300", prefix=first.prefix)
    (tmp_path / "hosts").write_text(f"{first.address} slots=1\nroot@{second.address} slots=1\n")
    options = "--hostfile", tmp_path / "hosts", *cluster.options[2:], "--set", "parallel.data=2"
    outcome = launch(*options, script(COMPARED_TRAINING), prefix=cluster.outside.prefix).succeeded()
    assert float(outcome.out) < 1e-12
    nodes = [rank["node"] for rank in outcome.report["ranks"]]
    assert nodes[0] == standing.address
    assert nodes[1].startswith(f"{second.address}:")
    assert nodes[1] != f"{second.address}:7300"
    # Its worker times kernels if the cluster has not been measured lately.
    home = tmp_path / "home2"
    verdicts = home / ".cache" / "meshwright" / "choices"
    others = [file for file in home.rglob("*") if not file.is_relative_to(verdicts) and file not in verdicts.parents]
    assert others == [home / ".bashrc"]


@pytest.mark.parametrize("ending", ["finished", "killed", "cut off"])
def test_paths_stay_text_and_the_daemons_end_with_the_job(cluster, script, tmp_path, ending):
    state = tmp_path / "it's $(touch ran) `touch ran`; here"
    options = *cluster.options, "--set", f"cluster.state_dir={state}", "--set", "recovery.timeout=2s"
    with watched(*options, script(WAITING), prefix=cluster.outside.prefix) as job:
        job.await_text(job.out, "begun")
        remote = [each for server in cluster.servers for each in descendants(server) if "meshwright" in each.name()]
        daemons = [each for each in remote if each.name() == "meshwrightd"]
        assert [each.environ()["HOME"] for each in daemons] == [str(tmp_path / "home1"), str(tmp_path / "home2")]
        assert all(
            each.cmdline()[1:] == ["--started-by", "ssh", "--log-level", "error", "--state-dir", str(state)]
            for each in daemons
        )
        assert len(list(state.iterdir())) == 2
        if ending == "finished":
            job.finish().succeeded()
        elif ending == "killed":
            psutil.Process(job.pid).kill()
        else:
            for host in cluster.hosts:
                cluster.cut(host, "control")
            job.await_text(job.err, "no node left")
        assert survivors(remote) == []
    assert list(state.iterdir()) == list(tmp_path.glob("**/ran")) == []


def test_a_lost_daemon_is_started_again_and_rejoins(cluster, script):
    options = *cluster.options, "--set=recovery.timeout=2s", "--set=recovery.snapshot_every=300ms"
    with watched(*options, script(ENDLESS_TRAINING), prefix=cluster.outside.prefix) as job:
        job.await_text(job.out, "training")
        descendants(cluster.servers[1], "meshwrightd")[0].kill()
        job.await_text(
            job.err, f"(?s)on 1 rank.*node {cluster.hosts[1].address}:\\d+ is back.*recovered in .* on 2 ranks"
        )


def test_remote_errors_are_relayed_and_nothing_prompts(cluster, script):
    def errors(*more):
        outcome = launch(*cluster.options, *more, script(""), prefix=cluster.outside.prefix)
        assert outcome.code == 1
        assert f"the daemon on {cluster.hosts[1].address} over ssh did not start" in outcome.err
        return outcome.err

    assert "nowhere/meshwrightd: No such file" in errors("--set", "cluster.daemon_command=/nowhere/meshwrightd")
    assert "Permission denied" in errors("--set", f"cluster.ssh={cluster.ssh.replace('-i ', '-i /nowhere')}")


def test_the_doctor_times_every_link_and_names_a_broken_one(cluster):
    options = *cluster.options, "--set", "cluster.interface=tensors"
    options += "--set", f"cluster.daemon_command=X=1 {COMMANDS / 'meshwrightd'}"
    healthy = ask("doctor", *options, "--json", prefix=cluster.outside.prefix).succeeded().report
    assert (len(healthy["nodes"]), healthy["problems"]) == (2, [])
    assert [link["bytes_per_second"] > 0 for link in healthy["links"]] == [True, True]
    cluster.cut(cluster.hosts[1], "tensors")
    broken = ask("doctor", *options, prefix=cluster.outside.prefix)
    assert (broken.code, broken.out.count("cannot reach")) == (1, 2)
