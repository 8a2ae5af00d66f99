"""A looped model: every position goes through the middle blocks several times. The loop count is a setting.

The demo's model was not trained in a loop, so only its row with one loop is accurate.
"""

from importlib.resources import files

from icot_perf.methods import Method
from icot_perf.profile import profile


class LoopedMiddle(Method):
    loops: int = 1

    def block_order(self, blocks):
        first, *middle, last = range(blocks)
        return [first, *middle * self.loops, last]


demo = files("icot_perf") / "demo"
for loops in (1, 4):
    report = profile(
        model=demo / "icot-si",
        method=LoopedMiddle,
        settings={"loops": loops},
        baseline=demo / "no-cot",
        task=demo / "mult_3x3_test.txt",
        max_new_tokens=12,
        limit=20,
    )
    row = report.rows[-1]
    print(f"{loops} loops on {row.engine}: accuracy {row.accuracy:.2f}, Speed {row.speed_normalized:.2f}")
