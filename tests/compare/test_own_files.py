"""Each side of a live comparison runs its own files, or the comparison is refused."""

import shutil
import sys
from pathlib import Path

import pytest

from icot_perf import InputError
from icot_perf.compare import compare
from icot_perf.compare.projects import open_project
from tests.compare.stand_in import FILES, git, make_project, study, write


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "project"))
    git("init")
    commit()
    return tmp_path / "project"


def commit(**files):
    write(Path.cwd(), files)
    git("add", ".")
    git("commit", "-m", "A change")


def correct(tmp_path, old="HEAD~1", new="HEAD", measure="bench/study.toml"):
    accuracy = compare(old, new, measure=measure, budget=1e-3, out=tmp_path / "out").rows[0].accuracy
    return accuracy.old_correct, accuracy.new_correct


def checkout(revision, tmp_path):
    (tmp_path / "scratch").mkdir()
    return open_project("old", revision, sys.executable, tmp_path / "scratch").root


@pytest.mark.parametrize("kind", FILES)
def test_a_study_in_an_untracked_folder_names_each_revisions_own_files(kind, project, tmp_path):
    commit(**{FILES[kind]: "bad"})
    write(project, {"bench/deep/study.toml": study("../../")})
    assert correct(tmp_path, measure="bench/deep/study.toml") == (12, 0)


def test_an_untracked_link_leads_to_each_revisions_own_file(project, tmp_path):
    commit(**{"weights.bin": "bad"})
    (project / "latest.bin").symlink_to(project / "weights.bin")
    write(project, {"bench/study.toml": study("../", model="../latest.bin")})
    assert correct(tmp_path) == (12, 0)


@pytest.mark.parametrize(
    ("kind", "way"), [*((kind, "{project}/") for kind in FILES), ("method", "../untracked/../")], ids=[*FILES, "back"]
)
def test_a_path_into_the_working_tree_is_refused(kind, way, project, tmp_path):
    commit(**{FILES[kind]: "bad"})
    path = way.format(project=project) + FILES[kind]
    write(project, {"untracked/file": "", "bench/study.toml": study("../", **{kind: path})})
    with pytest.raises(InputError, match=f"The old side, HEAD~1, read {project / FILES[kind]}, which is not its own"):
        correct(tmp_path)


def test_a_file_that_the_revision_lacks_is_not_taken_from_the_working_tree(project, tmp_path):
    commit(**{"added.txt": "good"})
    write(project, {"bench/study.toml": study("../", data=project / "added.txt")})
    with pytest.raises(InputError, match=r"old side, HEAD~1, read .*added\.txt"):
        correct(tmp_path)


def test_a_module_that_is_imported_late_from_the_working_tree_is_refused(project, tmp_path, monkeypatch):
    make_project(project, "main(); import late")
    commit(**{"lib/late.py": "A = 1"})
    commit(**{"lib/late.py": "A = 2"})
    monkeypatch.setenv("PYTHONPATH", str(project / "lib"), prepend=":")
    with pytest.raises(InputError, match=r"old side, HEAD~1, read .*lib/late\.py"):
        correct(tmp_path, measure="study.toml")


def test_an_absolute_path_serves_for_a_file_that_is_untracked_or_unchanged(project, tmp_path):
    commit(**{"m.py": "bad"})
    paths = {"data": project / "data.txt", "model": project / "runs" / "weights.bin"}
    write(project, {"runs/weights.bin": "good", "bench/study.toml": study("../", **paths)})
    assert correct(tmp_path) == (12, 0)


def test_a_folder_may_not_read_the_other_folders_version(project, tmp_path):
    new = shutil.copytree(project, tmp_path / "new")
    write(new, {"m.py": "bad"})
    with pytest.raises(InputError, match=r"The new side, .*, read .*project/m\.py"):
        correct(tmp_path, ".", new, measure=project / "study.toml")


def test_two_clones_may_not_both_read_the_working_trees_version(project, tmp_path):
    commit(**{"study.toml": study(method=project / "m.py")})
    for name in ("old", "new"):
        git("worktree", "add", "--detach", tmp_path / name)
    write(tmp_path / "new", {"m.py": "bad"})
    with pytest.raises(InputError, match=r"The new side, .*, read .*project/m\.py"):
        correct(tmp_path, tmp_path / "old", tmp_path / "new", measure="study.toml")


@pytest.mark.parametrize("removed", [False, True])
def test_submodules_are_written_at_their_commits_with_their_untracked_files(removed, project, tmp_path):
    for name in ("inner", "outer"):
        write(tmp_path, {f"{name}/code.py": "first"})
        git("init", tmp_path / name)
        if name == "outer":
            git("-C", tmp_path / name, "submodule", "add", tmp_path / "inner", "inner")
        git("-C", tmp_path / name, "add", ".")
        git("-C", tmp_path / name, "commit", "-m", "First")
    git("submodule", "add", "--name", "other name", tmp_path / "outer", "lib/outer")
    git("submodule", "update", "--init", "--recursive")
    commit()
    write(project, {"lib/outer/code.py": "second"})
    git("-C", "lib/outer", "commit", "-am", "Second")
    git("rm", "--force", "lib/outer") if removed else write(project, {"lib/outer/inner/weights.bin": "shared"})
    commit()
    before, root = git("status", "--porcelain"), checkout("HEAD~1", tmp_path)
    found = {str(path.relative_to(root)): path.read_text() for path in root.glob("lib/**/[cw]*.*")}
    shared = {} if removed else {"lib/outer/inner/weights.bin": "shared"}
    assert found == {"lib/outer/code.py": "first", "lib/outer/inner/code.py": "first"} | shared
    assert git("status", "--porcelain") == before


def test_a_submodule_that_lacks_the_commit_is_refused(project, tmp_path):
    git("clone", project, "lib")
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},lib")
    git("commit", "-m", "A commit that was never fetched")
    with pytest.raises(InputError, match="git cannot write out HEAD"):
        checkout("HEAD", tmp_path)


def test_ignored_files_join_a_folder_that_only_the_revision_tracked(project, tmp_path):
    commit(**{"models/small/config.json": "old", ".gitignore": "*.pt"})
    git("rm", "-r", "models")
    commit()
    write(project, {"models/small/config.json": "new", "models/small/weights.pt": "shared"})
    found = {path.name: path.read_text() for path in (checkout("HEAD~1", tmp_path) / "models/small").iterdir()}
    assert found == {"config.json": "old", "weights.pt": "shared"}


def test_nothing_is_written_through_a_link_that_the_revision_tracked(project, tmp_path):
    (tmp_path / "outside").mkdir()
    (project / "models").symlink_to(tmp_path / "outside")
    commit()
    git("rm", "models")
    commit(**{"models/README": "", "models/deep/README": ""})
    write(project, {"models/weights.pt": "", "models/deep/weights.pt": ""})
    checkout("HEAD~1", tmp_path)
    assert list((tmp_path / "outside").iterdir()) == []
