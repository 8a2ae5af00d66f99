from icot_perf.commands import run_commands
from icot_perf.compare.command import command

if __name__ == "__main__":
    run_commands({"compare": command}, "python -m icot_perf.compare")
