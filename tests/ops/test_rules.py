import os
import subprocess
import sys
from pathlib import Path

from jobs import BUILD, LIMIT_S, ROOT

# Their rule is to run broadcast.
WITHOUT_SPLITS = {"aten::arange.*", "aten::eye.*", "aten::linspace", "meshwright::distinct"}
# No script records these. The random plans of tests/shim/test_device.py run them.
PLANNERS_OWN = {"meshwright::enter_micro_batch", "meshwright::leave_micro_batch", "meshwright::port"}


def test_every_rule_agrees_with_its_op_in_every_signature():
    with subprocess.Popen([BUILD / "bin" / "rule_checker"], stdout=subprocess.PIPE, text=True) as checker:
        try:
            ticket = checker.stdout.readline()
            environment = os.environ | {"MESHWRIGHT_TICKET": ticket, "PYTHONPATH": str(ROOT / "tests")}
            samples = Path(__file__).with_name("rule_samples.py")
            subprocess.run([sys.executable, samples], env=environment, check=True, timeout=LIMIT_S)
            checked = dict(line.split() for line in checker.communicate(timeout=LIMIT_S)[0].splitlines())
        finally:
            checker.kill()
    assert {name for name, count in checked.items() if count == "never"} == PLANNERS_OWN
    assert {name for name, count in checked.items() if count == "0"} == WITHOUT_SPLITS
