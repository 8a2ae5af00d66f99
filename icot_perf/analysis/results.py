"""The figures of one or more runs. `--json` prints a `Report`, and every table is drawn from one."""

from icot_perf.records import Record

Interval = tuple[float, float]  # 95%


class Note(Record):
    """A sentence that must stand beside a row's figures in every format."""

    kind: str  # stable, for programs: "timing-only", "generated", "stop-rule", "throttled", "unfinished", ...
    text: str


class Conditions(Record):
    """What a row's speed was measured on."""

    device: str  # the card's or the processor's name
    threads: int | None  # on a CPU
    sm_clock_mhz: int | None  # the median over the row's valid rounds
    memory_clock_mhz: int | None
    power_limit_w: float | None
    software: tuple[str, ...] = ()  # the libraries that set a speed and the numeric flags, each as "name value"


class Result(Record):
    """One row on one engine. A figure that cannot be stated is None, and a note says why."""

    run: str  # the run folder
    group: str
    task: str
    label: str
    method: str
    engine: str
    dtype: str
    baseline: str | None  # the label of the row that Speed is divided by; the baseline names itself
    data_sha256: str
    conditions: Conditions
    n: int  # distinct examples measured
    rounds: int  # measured
    valid_rounds: int  # of those, the ones whose timings count
    correct: int | None = None  # correct, capped, unparsed and wrong add up to n; the first that applies counts
    capped: int | None = None
    unparsed: int | None = None
    wrong: int | None = None
    accuracy: float | None = None
    accuracy_interval: Interval | None = None
    accuracy_p_value: float | None = None  # paired, against the baseline
    examples_per_s: float | None = None
    speed_normalized: float | None = None
    speed_interval: Interval | None = None
    latency_p50_ms: float | None = None
    latency_p90_ms: float | None = None
    latency_p99_ms: float | None = None
    prompt_tokens_per_example: float | None = None
    tokens_per_example: float | None = None
    passes_per_example: float | None = None
    joules_per_example: float | None = None
    speedup_over_hf: float | None = None
    agree_with_hf: int | None = None  # outputs, of n, with the same tokens as this row on `hf`
    series: str | None = None  # shared by the rows of one sweep
    failure: str | None = None
    notes: tuple[Note, ...] = ()


class Report(Record):
    runs: tuple[str, ...]
    finished: bool
    rows: tuple[Result, ...]
