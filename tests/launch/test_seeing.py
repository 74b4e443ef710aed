"""Progress, traces, metrics and the plan's page."""

import collections
import html.parser
import itertools
import json
import os
import pty
import re
import subprocess
import urllib.error
import urllib.request

import pytest
from jobs import COMMANDS, COMPARED_TRAINING, launch, words_of
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from watching import watched

SLOW_INPUT = """
import sys, time, torch
model = torch.nn.Linear(64, 64).to("mesh")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(25):
    time.sleep(0.2)
    model(torch.randn(32, 64).to("mesh")).square().mean().backward()
    optimizer.step()
torch.mesh.synchronize()
print("trained", flush=True)
sys.stdin.read()
"""


def test_a_terminal_gets_progress(script):
    ours, theirs = pty.openpty()
    command = words_of(COMMANDS / "meshwright", "launch", "--nodes", 2, "--set", "parallel.data=2", script(SLOW_INPUT))
    subprocess.run(command, stdin=subprocess.DEVNULL, stderr=theirs, check=True, timeout=300)
    shown = os.read(ours, 1 << 16).decode()
    for descriptor in ours, theirs:
        os.close(descriptor)
    line = r"step \d+, [\d.]+ ms a step, [\d.]+ KiB a device, waiting \d+% for the script and \d+% for the network"
    assert re.search(line, shown), shown


def scrape(address, path="/metrics", **options):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(f"http://{address}{path}", **options), timeout=30) as answer:
        families = text_string_to_metric_families(answer.read().decode())
        return {sample.name: sample for family in families for sample in family.samples}


def test_a_pipe_gets_one_notice_of_slow_input_and_the_metrics_count_the_steps(daemon, script):
    node = daemon("--metrics", "127.0.0.1:0")
    of_daemon = node.stdout.readline().split()[-1]
    path = script(SLOW_INPUT, 'say "a\\b".py')
    with watched("--nodes", node.address, "--metrics", "127.0.0.1:0", path) as job:
        of_launcher = job.await_text(job.err, r"metrics on (\S+)")[1]
        job.await_text(job.out, "trained")
        for samples in scrape(of_launcher), scrape(of_daemon):
            assert samples["meshwright_steps_total"].value == 25
            assert samples["meshwright_script_wait_seconds_total"].value > 4
        assert samples["meshwright_job_restarts_total"].labels["title"].endswith(path.name)
        with pytest.raises(urllib.error.HTTPError, match="405"):
            scrape(of_daemon, method="POST")
        with pytest.raises(urllib.error.HTTPError, match="404"):
            scrape(of_daemon, "/jobs")
        lines = job.finish().succeeded().err.splitlines()
    assert len(lines) == 2
    assert re.search("the script is the bottleneck.* 8.00 KiB of input a step", lines[1])
    assert re.search(r"Its time goes to its own code \d+% \(\d+% before say", lines[1])
    assert "data.on_nodes" not in lines[1]


STARVING = """
import time, torch
weight = torch.nn.Parameter(torch.ones(4096, 2, device="cuda"))
optimizer = torch.optim.SGD([weight], 0.1)
def slowly(row):
    time.sleep(0.1)
    return row
rows = iter(torch.utils.data.DataLoader(range(10**6), collate_fn=slowly))
while True:
    loss = weight.sum()
    {}
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("line", "cause", "place", "advice"),
    [
        ("time.sleep(0.1)\n    torch.ones(64, 4096).cuda()", "inputs", "before train.py:11", "data.on_nodes: true"),
        ("next(rows)", "inputs", "at train.py:10", "DataLoader workers"),
        ("value = loss.detach() + 1; [value.item() for _ in range(100)]", "reads", "at train.py:10", "Add up values"),
        ("for _ in range(3000): weight.detach() + 1", "recording", "at train.py:10", "torch.compile"),
    ],
)
def test_the_notice_of_a_slow_script_names_the_cause_and_its_line(script, line, cause, place, advice):
    with watched(script(STARVING.format(line))) as job:
        notice = job.await_text(job.err, "the script is the bottleneck.*\n")[0]
    assert re.search(rf"Its time goes to {cause} \d+% \(\d+% {place}\b.*{advice}", notice)


def test_a_trace_has_each_ranks_compute_and_communication(script, tmp_path):
    trace = tmp_path / "trace.json"
    launch("--nodes", 2, "--set", "parallel.data=2", "--trace", trace, script(COMPARED_TRAINING)).succeeded()
    events = json.loads(trace.read_text())["traceEvents"]
    ranks = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    assert ranks.keys() == {"rank 0", "rank 1"}
    tracks = collections.defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append(event)
    for pid in ranks.values():
        own = [event for (process, _), track in tracks.items() if process == pid for event in track]
        assert {event["cat"] for event in own} == {"compute", "communication", "wait"}
        assert any(event["name"].startswith("aten::mm") for event in own)
    for track in tracks.values():  # Perfetto drops spans that overlap on one track.
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.002 for a, b in itertools.pairwise(track))


ODD_NAME = "<img src=x onerror=alert(1)>&amp;"
PIPELINED = f"""
import torch
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(7)))
model.add_module({ODD_NAME!r}, torch.nn.Linear(512, 512))
optimizer = torch.optim.AdamW(model.to("mesh").parameters())
while True:
    optimizer.zero_grad()
    model(torch.randn(2048, 512).to("mesh")).square().mean().backward()
    optimizer.step()
"""


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = collections.Counter(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_control_characters_in_a_modules_name_do_not_reach_the_terminal(script):
    text = PIPELINED.replace(repr(ODD_NAME), repr("wipe\x1b[2J\x9b\r"))
    outcome = launch("--cluster", "h100-1x8", "--details", script(text), verb="plan").succeeded()
    assert r"wipe\x1b[2J\xc2\x9b\x0d" in outcome.out
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_the_plans_page_stands_alone_and_is_drawn_in_chromium(script, tmp_path):
    file, picture = tmp_path / "plan.html", tmp_path / "plan.png"
    pins = "--set", "parallel.pipeline=4", "--set", "parallel.micro_batches=8"
    launch("--cluster", "h100-1x8", *pins, "--html", file, script(PIPELINED), verb="plan").succeeded()
    browser = "chromium-headless-shell", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"
    output = "--dump-dom", f"--screenshot={picture}", "--window-size=1100,1400", f"--user-data-dir={tmp_path}/profile"
    page = Page(subprocess.run([*browser, *output, file.as_uri()], capture_output=True, text=True, timeout=120).stdout)

    assert (page.tags["svg"], page.tags["polyline"], page.tags["tr"]) == (2, 4, 5)
    assert ODD_NAME in page.texts
    assert not page.tags.keys() & {"img", "script", "link"}
    assert not page.attributes & {"src", "href"}
    pixels = {colour: count for count, colour in Image.open(picture).convert("RGB").getcolors(1 << 24)}
    forward, backward = (0x3B, 0x78, 0xC4), (0xE0, 0x8A, 0x2E)
    assert min(pixels[forward], pixels[backward]) > 1000
