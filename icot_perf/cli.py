"""`icot-perf VERB`."""

from icot_perf.commands import run_commands
from icot_perf.compare.command import command as compare
from icot_perf.profile.command import command as profile
from icot_perf.report.command import command as report
from icot_perf.score.command import command as score


def main() -> None:
    run_commands({"profile": profile, "score": score, "report": report, "compare": compare}, "icot-perf")
