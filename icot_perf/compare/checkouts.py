"""A git revision as a folder. The user's working tree and index are only read."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from icot_perf.commands import notify

_SUBMODULE_MODE = "160000"
_NEVER_LINKED = ("__pycache__", ".git")


def git(*arguments: object, check: bool = True, environment: dict[str, str] | None = None) -> str:
    if shutil.which("git") is None:
        return ""
    command = ["git", "--no-optional-locks", *map(str, arguments)]
    variables = os.environ | (environment or {})
    done = subprocess.run(command, capture_output=True, check=check, errors="surrogateescape", env=variables)
    return done.stdout.strip("\n")


def working_tree(folder: Path = Path()) -> Path | None:
    """The top of the one that the folder lies in."""
    return Path(top) if (top := git("-C", folder, "rev-parse", "--show-toplevel", check=False)) else None


def is_tracked(file: Path) -> bool:
    return bool(git("--literal-pathspecs", "-C", file.parent, "ls-files", "--", file.name, check=False))


def write_out(commit: str, root: Path, study: Path) -> None:
    """With links to what git does not track, such as a checkpoint, since both sides need that.

    `study` is the study's path under `root`. No folder on the way to it is a link, which `..` would follow back.
    """
    top = Path(git("rev-parse", "--show-toplevel"))
    _write_tracked(Path(git("rev-parse", "--absolute-git-dir")), commit, top, root, Path(f"{root}.index"))
    for source in _untracked(top):
        link = root / source.relative_to(top)
        # The revision may have a file, or a link to anywhere, where the working tree has a folder.
        if Path(os.path.realpath(link.parent)) == link.parent and not any(map(Path.is_file, link.parents)):
            _link(source, top, root, study)


def _write_tracked(repository: Path, commit: str, tree: Path, root: Path, index: Path) -> None:
    """`tree` is the place of `root` in the working tree."""
    root.mkdir(exist_ok=True)
    variables = {"GIT_DIR": str(repository), "GIT_WORK_TREE": str(root), "GIT_INDEX_FILE": str(index)}
    git("-C", root, "read-tree", "--no-recurse-submodules", commit, environment=variables)
    git("-C", root, "checkout-index", "--all", environment=variables)
    for path, its_commit in _submodules(git("-C", root, "ls-files", "-z", "--stage", environment=variables)):
        if its_repository := _repository_of(path, repository, tree, root):
            _write_tracked(its_repository, its_commit, tree / path, root / path, index)
        else:
            notify(f"warning: the submodule {tree / path} stays empty, since it has never been fetched here.")


def _submodules(staged: str) -> Iterator[tuple[str, str]]:
    """The path and the commit of each."""
    for facts, _, path in (entry.partition("\t") for entry in staged.split("\0")):
        if facts.startswith(_SUBMODULE_MODE):
            yield path, facts.split()[1]


def _repository_of(path: str, parent: Path, tree: Path, root: Path) -> Path | None:
    """That of a submodule which has since been moved or removed is still kept, under its name."""
    listed = git("config", "--file", root / ".gitmodules", "-z", "--get-regexp", r"^submodule\..*\.path$", check=False)
    keys = (key for key, _, value in (entry.partition("\n") for entry in listed.split("\0")) if value == path)
    kept = [parent / "modules" / key.removeprefix("submodule.").removesuffix(".path") for key in keys]
    return next(filter(Path.exists, [*kept, tree / path / ".git"]), None)


def _untracked(tree: Path) -> Iterator[Path]:
    """Ignored files too, and those in submodules. A folder with no tracked file stands for all that it holds."""
    yield from (
        tree / name for name in git("-C", tree, "ls-files", "-z", "--others", "--directory").split("\0") if name
    )
    for path, _ in _submodules(git("-C", tree, "ls-files", "-z", "--stage")):
        if (tree / path / ".git").exists():
            yield from _untracked(tree / path)


def _link(source: Path, top: Path, root: Path, study: Path) -> None:
    """What the revision tracks stays. An untracked link to a place in the project leads to this side's own."""
    link, target = root / source.relative_to(top), Path(os.path.realpath(source))
    if source.name in _NEVER_LINKED or link.is_symlink() or link.is_file():
        return
    if source.is_dir() and (link.is_dir() or (link in study.parents and target == source)):
        for child in source.iterdir():
            _link(child, top, root, study)
    elif not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        is_inner_link = target != source and target.is_relative_to(top)
        link.symlink_to(root / target.relative_to(top) if is_inner_link else source)
