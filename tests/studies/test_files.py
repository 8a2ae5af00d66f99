import re

import pytest

from icot_perf import InputError
from icot_perf.records.study import Group, Row, Settings, Study
from icot_perf.studies.files import read_study

TASKS = '[tasks]\n"4×4" = "mult:4"\nmine = "data/test.txt"\n'
GROUP = '[[groups]]\nlabel = "GPT-2"\nbaseline = "No CoT"\n'
BASELINE = '[[groups.rows]]\nlabel = "No CoT"\nmodel = "./no-cot"\nmethod = "no-cot"\n'
ROW = '[[groups.rows]]\nlabel = "SI"\nmodel = "org/si"\n'
STUDY = TASKS + GROUP + BASELINE + ROW


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "study.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_study(tmp_path / "study.toml")

    return read


def swept(read, keys):
    return read(f'[tasks]\nt = "mult:4"\n[[groups]]\n[[groups.rows]]\n{keys}').study.groups[0].rows


def test_every_row_runs_every_task(read, tmp_path):
    file = read('rounds = 5\nengines = ["hf", "triton"]\ndtype = "bfloat16"\n' + STUDY + "[slurm]\ntime = 30\n")
    rows = (Row("No CoT", f"{tmp_path}/no-cot", "no-cot"), Row("SI", "org/si"))
    sources = {"4×4": "mult:4", "mine": f"{tmp_path}/data/test.txt"}
    groups = tuple(Group("GPT-2", task, source, rows, "No CoT", "bfloat16") for task, source in sources.items())
    assert file.study == Study(Settings(engines=("hf", "triton"), rounds=5), groups)
    assert file.slurm == {"time": 30}


def test_groups_and_rows_choose_their_tasks_and_groups_their_dtype(read):
    second = '[[groups]]\nlabel = "Big"\ndtype = "float16"\ntasks = "mine"\n' + ROW
    groups = read('dtype = "float32"\n' + STUDY + 'tasks = ["4×4"]\n' + second).study.groups
    assert [(group.label, group.task, group.dtype, [row.label for row in group.rows]) for group in groups] == [
        ("GPT-2", "4×4", "float32", ["No CoT", "SI"]),
        ("GPT-2", "mine", "float32", ["No CoT"]),
        ("Big", "mine", "float16", ["SI"]),
    ]


@pytest.mark.parametrize(
    "saved",
    [b"\xef\xbb\xbf" + STUDY.encode(), STUDY.replace("\n", "\r\n"), STUDY.replace("\n", "  \n\n\t"), STUDY.rstrip()],
)
def test_the_way_a_file_is_saved_changes_nothing(read, saved):
    assert read(saved) == read(STUDY)


def test_one_engine_needs_no_list(read):
    assert read('engines = "hf"\n' + STUDY).study.settings.engines == ("hf",)


def test_a_sweep_over_checkpoints_fills_path_and_label(read, tmp_path):
    rows = swept(read, 'label = "Epoch {epoch} {kept}"\nmodel = "./{task}/checkpoint_{epoch}"\nsweep.epoch = [1, 20]')
    assert [(row.label, row.model) for row in rows] == [
        ("Epoch 1 {kept}", f"{tmp_path}/t/checkpoint_1"),
        ("Epoch 20 {kept}", f"{tmp_path}/t/checkpoint_20"),
    ]


def test_a_sweep_over_settings_takes_every_combination_and_names_it(read):
    rows = swept(read, 'label = "C"\nmodel = "m"\nsweep = {latents = [0, 6], max_new_tokens = [8, 9]}')
    assert [(row.label, row.latents, row.max_new_tokens, row.series) for row in rows] == [
        (f"C (latents={latents}, max_new_tokens={cap})", latents, cap, "C") for latents in (0, 6) for cap in (8, 9)
    ]


def test_paths_are_taken_from_the_file_and_not_the_working_directory(tmp_path, monkeypatch):
    home = tmp_path / "paper"
    (home / "ckpt").mkdir(parents=True)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    models = {
        "ckpt/a": f"{home}/ckpt/a",
        "../b": f"{tmp_path}/b",
        "here/c": f"{home}/here/c",  # or the working directory's would be opened
        "~/d": "/home/someone/d",
        "org/name": "org/name",
        "random:gpt2": "random:gpt2",
    }
    row = f'label = "r"\nbase = "./base"\nmethod = "mine.py:Mine"\nsweep.model = {list(models)}\n'
    (home / "s.toml").write_text(f'[tasks]\nt = "t.txt"\n[[groups]]\n[[groups.rows]]\n{row}')
    (group,) = read_study(home.relative_to(tmp_path) / "s.toml").study.groups
    assert [row.model for row in group.rows] == list(models.values())
    assert (group.source, group.rows[0].base) == (f"{home}/t.txt", f"{home}/base")
    assert group.rows[0].method == f"{home}/mine.py:Mine"


def test_a_link_into_a_cache_keeps_the_suffix_that_tells_its_format(read, tmp_path):
    (tmp_path / "3f9a").write_text("")
    (tmp_path / "test.jsonl").symlink_to(tmp_path / "3f9a")
    assert read(STUDY.replace("data/test.txt", "test.jsonl")).study.groups[1].source == f"{tmp_path}/test.jsonl"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3\n" + STUDY, "unknown key 'round'. Did you mean 'rounds'?"),
        ('Engine = "hf"\n' + STUDY, "Did you mean 'engines'?"),
        (STUDY.replace("baseline", "basline"), "group 1: unknown key 'basline'. Did you mean 'baseline'?"),
        (STUDY + "max-new-tokens = 4", "group 1, row 2: unknown key 'max-new-tokens'. Did you mean 'max_new_tokens'?"),
        (STUDY + "rounds = 4", "row 2: 'rounds' does not belong here. Put it at the top of the file."),
        (STUDY + 'baseline = "SI"', "Put it under [[groups]]."),
        (TASKS + 'device = "cpu"\n' + GROUP + BASELINE, "[tasks]: 'device' does not belong here"),
        (TASKS + "v1.2 = 'a.txt'\n" + GROUP + BASELINE, "[tasks], v1 has no source"),
        (STUDY + "[slurm]\ntime = 1.5", "[slurm], time: Expected"),
        (STUDY + 'latents = "six"', "row 2, latents: Expected `int | null`, got `str`"),
        (STUDY + 'rule = "Exact"', "Did you mean 'exact'?"),
        ('dtype = "bf16"\n' + STUDY, "no dtype 'bf16'. Choose from: float32, bfloat16, float16."),
        ("rounds = 0\n" + STUDY, "rounds: Expected `int` >= 1"),
        ("memory_gb = nan\n" + STUDY, "memory_gb: Expected `float`"),
        ("format_version = 2\n" + STUDY, "has format_version 2"),
        (STUDY.replace('baseline = "No CoT"', 'baseline = "No-CoT"'), "Did you mean 'No CoT'?"),
        (TASKS + GROUP + BASELINE + 'tasks = ["4×4"]\n' + ROW, "is not one of its rows on mine"),
        (STUDY + 'tasks = ["4x4"]', "'4x4' is not one of its tasks. Did you mean '4×4'?"),
        (STUDY + "tasks = []", "empty list of tasks"),
        (STUDY + ROW, "two rows labelled 'SI' on 4×4"),
        (STUDY + GROUP + BASELINE, "two groups labelled 'GPT-2' on 4×4"),
        (STUDY + '[[groups.rows]]\nlabel = "x"', "row 3: Object missing required field `model`"),
        (STUDY + "sweep.latent = [1]", "Did you mean 'latents'?"),
        (STUDY + "sweep.latents = 3", "sweep, latents: Expected `array`"),
        (STUDY + "sweep.latents = []", "a sweep of no rows"),
        (STUDY + "latents = 2\nsweep.latents = [1]", "both sets and sweeps 'latents'"),
        (STUDY + f"sweep.latents = {list(range(999))}\nsweep.eos_count = {list(range(1, 999))}", "more than 5,000"),
        (STUDY + f"sweep.eos_count = {list(range(1, 3000))}", "past 5,000 rows"),
        (STUDY + r'base = "./\u0000"', "null character"),
        (TASKS + GROUP, "group 1 has no rows"),
        (TASKS, "has no [[groups]]"),
        ("", "has no [tasks]"),
        (STUDY + "prompt = unquoted", "not valid TOML: Invalid value (at line 14"),
        (STUDY.encode("utf-16"), "Save it as UTF-8"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: re.sub(r"\W+", "-", str(value)[-30:]),
)
def test_a_fault_is_named_with_its_place(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "none.toml", tmp_path):
        with pytest.raises(InputError, match=f"The study {path} cannot be read"):
            read_study(path)
