"""Jobs under random SIGKILLs, SIGSTOPs and partitions. It needs root, for network namespaces.

The seed fixes the jobs and the faults, but not how they interleave.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.report import Report
from harness.chaos.driver import CRASHED, ChaosPlan, run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ChaosPlan._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    parser.add_argument("--keep", type=Path, help="copy the logs and states to this new directory")
    options = vars(parser.parse_args())
    keep, began = options.pop("keep"), time.monotonic()
    plan = ChaosPlan(**options)
    report = Report(
        f"{plan.kills} kills, {plan.stops} stops and {plan.partitions} partitions, seed {plan.seed}"
    )
    findings = run(plan, keep)
    report.row("jobs acknowledged and ended", findings.states.total(), "", at_least=plan.jobs)
    for state, count in findings.states.most_common():
        report.row(f"  {state}", count, "")
    report.row("  run again under `retry`", findings.retried, "")
    report.row("  task lists", findings.lists, "")
    report.row("  submitted by jobs", findings.submitted_by_jobs, "")
    report.row("further jobs, killed in bulk", findings.killed_in_bulk, "")
    report.row("further jobs, stopped, changed and requeued", findings.changed, "")
    report.row("further arrays, whose failures were run again", findings.arrays, "")
    report.row("submissions that failed", findings.unacknowledged, "")
    for kind, details in findings.violations.items():
        report.row(kind, len(details), "", at_most=0)
    report.row("time", time.monotonic() - began, "s")
    for detail in findings.violations[CRASHED]:
        print(detail, file=sys.stderr)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
