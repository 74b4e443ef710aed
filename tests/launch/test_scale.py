import pytest
from jobs import LONG, descendants, launch
from stand_ins import STEPPING, install_stand_ins
from watching import watched


@pytest.fixture
def stand_ins(tmp_path):
    return install_stand_ins(tmp_path / "bin")


def cluster(nodes, devices, spares=0):
    pins = f"--set=parallel.data={nodes * devices}", "--set=parallel.zero=1", "--set=recovery.timeout=60s"
    return "--nodes", nodes + spares, "--devices-per-node", devices, f"--set=recovery.spare_nodes={spares}", *pins


def test_the_scripts_bytes_for_a_step_follow_the_nodes_and_not_the_ranks(script, stand_ins):
    def for_a_step(nodes, devices):
        words = *cluster(nodes, devices), "--set=recovery.max_restarts=0", script(STEPPING)
        few, many = (launch(*words, input=f"{steps}\n", **stand_ins).succeeded().report["script"] for steps in (5, 25))
        return (sum(many.values()) - sum(few.values())) / 20 - 1024 * 16 * 4

    assert for_a_step(4, 16) < 1.25 * for_a_step(4, 1)


@pytest.mark.parametrize(("nodes", "devices"), [(128, 8), (1000, 1)] if LONG else [(24, 2)])
def test_a_job_of_many_nodes_starts_under_a_low_limit_on_descriptors_steps_and_recovers(
    script, stand_ins, nodes, devices
):
    prefix = "sh", "-c", f'ulimit -Sn {min(nodes * 2, 1024)} && exec "$@"', "sh", *stand_ins["prefix"]
    words = *cluster(nodes, devices, spares=1), "--set=recovery.snapshot_every=1ms", script(STEPPING)
    with watched(*words, prefix=prefix, commands=stand_ins["commands"]) as job:

        def step():
            start = len(job.out.text)
            print(6, file=job.process.stdin, flush=True)
            job.await_text(job.out, "stepped", start)

        step()
        for victim in descendants(job, "meshwrightd")[3:5]:  # A spare replaces the first, but not the second.
            start = len(job.err.text)
            victim.kill()
            job.await_text(job.err, "recovered in", start)
            step()
        report = job.finish().succeeded().report
    assert (len(report["ranks"]), len(report["recoveries"])) == ((nodes - 1) * devices, 2), job.err.text
