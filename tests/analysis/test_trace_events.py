import pytest

from icot_perf.analysis.trace_events import EXAMPLE, PREFILL, STEP, summarize_events
from icot_perf.records.runs import Kernel


def event(category, name, start_us, end_us, tid=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start_us,
        "dur": end_us - start_us,
        "tid": tid,
        "args": args,
    }


def graph(phase, launch_us, *kernels):
    """The host's mark ends long before the device runs the kernels that it launched."""
    return [
        event("user_annotation", phase, launch_us, launch_us + 3),
        event("cuda_runtime", "cudaGraphLaunch", launch_us + 1, launch_us + 2, correlation=launch_us),
        *(event("kernel", name, start, end, tid=7, correlation=launch_us) for name, start, end in kernels),
    ]


def test_kernels_that_overlap_count_once_and_belong_to_the_phase_that_launched_them():
    events = [
        {"ph": "M", "name": "process_name"},
        *graph("warm-up", 50, ("matvec", 60, 90)),
        event("user_annotation", EXAMPLE, 100, 200),
        *graph(PREFILL, 101, ("matmul", 110, 130)),
        *graph(STEP, 105, ("matvec", 140, 160), ("attend", 145, 170), ("norm", 150, 165), ("matvec", 168, 190)),
        event("gpu_user_annotation", STEP, 140, 190, tid=7),
        *graph(STEP, 135, ("matvec", 190, 260)),  # started ahead of the last token
    ]
    trace = summarize_events(events[::-1], [2], True, "file")
    assert trace.kernels == (
        Kernel("matvec", 2, 0, 40_000),
        Kernel("matmul", 1, 20_000, 0),
        Kernel("attend", 1, 0, 10_000),
        Kernel("norm", 1, 0, 0),
    )
    assert (trace.examples, trace.steps, trace.launches_per_token) == (1, 1, 2.5)
    assert trace.busy_share == pytest.approx(0.7)


def test_an_operator_is_not_charged_for_those_that_it_calls():
    events = [
        event("user_annotation", EXAMPLE, 0, 100),
        event("user_annotation", PREFILL, 0, 90),
        event("cpu_op", "linear", 10, 50),
        event("cpu_op", "addmm", 10, 40),
        event("cpu_op", "copy", 20, 25),
        event("cpu_op", "copy", 50, 52),
        event("cpu_op", "elsewhere", 15, 80, tid=2),
    ]
    trace = summarize_events(events, [1], False, "file")
    assert trace.kernels == (Kernel("addmm", 1, 25_000, 0), Kernel("linear", 1, 10_000, 0), Kernel("copy", 2, 7000, 0))
    assert (trace.launches_per_token, trace.busy_share) == (2, pytest.approx(0.42))


def test_a_gpu_trace_with_only_the_hosts_events_is_no_summary():
    events = [event("user_annotation", EXAMPLE, 0, 100), *graph(PREFILL, 1), event("cpu_op", "linear", 2, 3)]
    assert summarize_events(events, [1], True, "file") is None
    assert summarize_events([], [1], False, "file") is None


def test_compiled_code_has_the_same_name_in_every_run():
    events = [
        event("user_annotation", EXAMPLE, 0, 100),
        event("user_annotation", PREFILL, 0, 90),
        event("cpu_op", "Torch-Compiled Region: 0/1", 10, 50),
        event("cpu_op", "## Call CompiledFxGraph fe2ixbcspzlnmuxbg74aayo2 ##", 15, 45),
    ]
    names = [kernel.name for kernel in summarize_events(events, [1], False, "file").kernels]
    assert names == ["CompiledFxGraph", "Torch-Compiled Region"]
