"""Whether a side of a live comparison used its own files, and none of the other side or of the working tree."""

import filecmp
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from icot_perf.compare.checkouts import is_tracked, working_tree
from icot_perf.compare.projects import Project

_INSTALLED = re.compile(r"/lib(64)?/python3\.\d+t?/")  # an environment inside a project may serve both sides


class OwnFiles:
    def __init__(self, project: Project, other: Project, out: Path) -> None:
        self._project, self._other, self._out = project, other, out
        self._top = working_tree()
        self._own_top = project.root if project.commit else working_tree(project.root)  # a folder may be a clone
        self._checked: set[str] = set()

    def check_modules(self, modules: Mapping[str, str]) -> None:
        """A package that is installed for editing would be the same code on both sides."""
        foreign = list(filter(None, (self._other.root, self._project.commit and self._top)))
        for name, file in modules.items():
            if not Path(file).is_relative_to(self._project.root) and any(map(Path(file).is_relative_to, foreign)):
                raise self._project.fault(
                    f"imports {name} from {file}, which is not its own copy. Move the package to the top of the "
                    "project or into src/, or give each side a Python with its own."
                )

    def check_opened(self, paths: Iterable[str]) -> None:
        """However a path was written, the file that it led to must hold what this side has in that place."""
        for path in (path for path in paths if path not in self._checked):
            self._checked.add(path)
            real = os.path.realpath(path)
            if os.path.isfile(real) and not _INSTALLED.search(real) and self._is_foreign(Path(real)):  # noqa: PTH113
                raise self._project.fault(
                    f"read {real}, which is not its own version of that file. Name the file by a relative path that "
                    "passes through no link and no untracked folder. If both sides are to use it, move it out of "
                    "the project."
                )

    def _is_foreign(self, file: Path) -> bool:
        if file.is_relative_to(self._project.root) or file.is_relative_to(self._out):
            return False
        if self._top and self._own_top and file.is_relative_to(self._top):
            own = self._own_top / file.relative_to(self._top)
            if _differ(own, file) if own.is_file() else self._project.commit and is_tracked(file):
                return True
        if file.is_relative_to(self._other.folder):  # where one of two folders lacks a file, they may share it
            own = self._project.folder / file.relative_to(self._other.folder)
            return own.is_file() and _differ(own, file)
        return False


def _differ(one: Path, other: Path) -> bool:
    return not (one.samefile(other) or filecmp.cmp(one, other, shallow=False))
