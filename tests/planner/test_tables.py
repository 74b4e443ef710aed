"""Where embedding tables lie, and how their ids and rows travel."""

import re
from pathlib import Path

import pytest
from jobs import CLUSTER, ROOT, launch, slow_cluster

MODELS = Path(__file__).with_name("table_models.py")
MIB = 1 << 20
OFFLOADING = "memory.offload=auto memory.limit=16MiB"


def train(name, ranks, settings="", *more, cluster=CLUSTER):
    words = [f"--set={each}" for each in settings.split()]
    return launch("--cluster", cluster, "--devices-per-node", ranks, *words, MODELS, name, *more).succeeded()


def line(label, outcome):
    return re.search(rf"^  {label} +(.*)", outcome.out, re.M)[1]


@pytest.mark.parametrize("ranks", [2, 3])
def test_many_tables_lie_whole_on_single_ranks_and_share_their_exchanges(ranks):
    outcome = train("many", ranks, f"parallel.data={ranks}")
    assert line("tables", outcome) == "6 whole on one rank"
    assert int(re.search(r"(\d+) all_to_all", line("moved", outcome))[1]) < 6
    table = 40_000 * 16 * 4
    assert all(rank["weight_bytes"] // table == 6 // ranks for rank in outcome.report["ranks"])


@pytest.mark.parametrize(("ranks", "settings"), [(1, ""), (2, "parallel.data=2"), (3, "parallel.random_plan=4")])
def test_one_kernel_serves_many_tables(ranks, settings):
    outcome = train("bags", ranks, settings)
    if ranks == 1:
        each = "embedding index_add index_select distinct add_rows take_rows"
        assert set(re.findall(r"^batched: (.*)", outcome.out, re.M)[0].split()) == set(each.split())


def test_an_id_out_of_range_names_its_own_table_among_those_of_one_kernel():
    outcome = launch(MODELS, "bad_id")
    assert re.search(r"IndexError.* it is 2000, and the size is 2000.*in the table 'tables.3'", outcome.err, re.S)


def test_whole_tables_count_against_the_limit_of_their_own_rank_alone():
    outcome = train("many", 3, "parallel.data=3 memory.limit=20MiB")  # With Adagrad's state they take 29 MiB.
    assert line("tables", outcome) == "6 whole on one rank"
    assert all(rank["peak_bytes"] <= 20 * MIB for rank in outcome.report["ranks"])


def test_a_table_that_would_outweigh_the_others_is_split():
    assert re.match(r"1 split by \w+, 4 whole on one rank", line("tables", train("uneven", 2, "parallel.data=2")))


@pytest.mark.parametrize("settings", ["", "memory.offload=always"])
def test_each_id_goes_once_to_the_rank_that_has_its_row(settings, tmp_path):
    outcome = train("narrow", 3, f"parallel.data=3 parallel.zero=3 {settings}", cluster=slow_cluster(tmp_path, 1e7))
    assert line("tables", outcome) == "1 split by rows; ids are routed to their rows"
    assert all(rank["sent_bytes"] < (1 << 16) * 8 // 3 for rank in outcome.report["ranks"])


@pytest.mark.parametrize(("ranks", "seed"), [(2, 1), (3, 5)])
def test_random_plans_give_sparse_gradients_the_cpus_results(ranks, seed):
    tests = "-m", "pytest", "-qx", "--tb=short", "-p", "no:cacheprovider", "tests/on_device/test_sparse_gradients.py"
    launch("--devices-per-node", ranks, f"--set=parallel.random_plan={seed}", *tests, cwd=ROOT).succeeded()


def test_a_slow_disk_is_asked_for_the_next_batchs_rows_during_a_step():
    outcome = train("cold", 2, "memory.offload=always memory.limit=8MiB")
    assert sum(rank["prefetched_rows"] for rank in outcome.report["ranks"]) > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_frozen_table_is_read_in_place_from_its_read_only_file(ranks, tmp_path):
    report = train("frozen", ranks, OFFLOADING, tmp_path / "table.pt").report
    assert all(rank["disk_bytes"] < 8 * MIB and rank["peak_bytes"] <= 16 * MIB for rank in report["ranks"])  # Of 49.


def test_such_a_table_is_saved_whole_and_is_copied_before_it_is_trained(tmp_path):
    train("thawed", 2, OFFLOADING, tmp_path / "table.pt")


def test_writing_to_its_file_after_all_is_an_error_that_loses_nothing(tmp_path):
    outcome = train("overwritten", 2, OFFLOADING, tmp_path / "table.pt")
    assert "table.pt was read-only and so is read in place, but has been written to" in outcome.out
