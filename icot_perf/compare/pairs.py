"""One pair of a live comparison: `profile` on each side, in a fresh process each, taking turns on the device."""

import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from icot_perf import store
from icot_perf.analysis.schedule import round_order
from icot_perf.compare.projects import Project, working_tree
from icot_perf.errors import SideError
from icot_perf.launching import baton
from icot_perf.launching.worker import kill_tree

_PACKAGES = ("icot_perf", "icot_kernels")
# The project's own code comes first, and this release last, for a Python that has none.
_START = "import json, runpy, sys; first, last = json.loads(sys.argv.pop(1)); sys.path[:] = [*first, *sys.path, last]; "
_PROFILE = "sys.dont_write_bytecode = True; runpy.run_module('icot_perf.profile', run_name='__main__')"
_HAS_BATON = "sys.dont_write_bytecode = True; import icot_perf.launching.baton"


class NoRoomForBoth(Exception):
    """The sides cannot be on the device at the same time."""


class Launcher:
    def __init__(self, projects: Sequence[Project], arguments: Sequence[str], scratch: Path) -> None:
        self._projects, self._arguments, self._ours = projects, arguments, scratch / "ours"
        self._ours.mkdir()
        home = Path(__file__).parents[2]
        for package in (path for name in _PACKAGES for path in (home / name, home / "kernels" / name) if path.is_dir()):
            (self._ours / package.name).symlink_to(package)

    def can_take_turns(self) -> bool:
        """An older release on either side cannot."""
        probes = (subprocess.run(self._command(one, _HAS_BATON), capture_output=True) for one in self._projects)
        return all(probe.returncode == 0 for probe in probes)

    def together(self, folders: Sequence[Path]) -> None:
        with ExitStack() as stack:
            sides = [
                stack.enter_context(self._start(*pair, True)) for pair in zip(self._projects, folders, strict=True)
            ]
            _conduct(sides)

    def one_after_another(self, folders: Sequence[Path], number: int) -> None:
        for place in round_order(len(folders), number):
            with self._start(self._projects[place], folders[place], False) as side:
                side.finish()

    def _start(self, project: Project, folder: Path, with_baton: bool) -> "_Side":
        command = [*self._command(project, _PROFILE), *self._arguments, "--out", str(folder)]
        foreign = [one.root for one in self._projects if one.root != project.root]
        return _Side(project, command, folder, with_baton, foreign + ([working_tree()] if project.commit else []))

    def _command(self, project: Project, code: str) -> list[str]:
        homes = (home / part for home in (project.folder, project.root) for part in ("", "src"))
        first = [*homes, *(path.parent for path in project.root.glob("kernels/icot_kernels"))]
        return [project.python, "-P", "-c", _START + code, json.dumps([list(map(str, first)), str(self._ours)])]


class _Side:
    def __init__(
        self, project: Project, command: list[str], folder: Path, with_baton: bool, foreign: list[Path]
    ) -> None:
        self._project, self._folder, self._foreign = project, folder, foreign
        self._log = folder.parent.parent / f"{project.age}.log"
        (from_side, its_out), (its_in, to_side) = os.pipe(), os.pipe()
        self._incoming, self._outgoing = os.fdopen(from_side, "rb"), os.fdopen(to_side, "wb", buffering=0)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=project.folder,
                env=os.environ | ({baton.VARIABLE: f"{its_in},{its_out}"} if with_baton else {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=(its_in, its_out),
            )
        os.close(its_in)
        os.close(its_out)
        self.request: dict[str, Any] | None = None  # what it is waiting to do; None once it has ended
        self.memory: tuple[float, float] | None = None  # the bytes that it needs, and those that it found free

    def listen(self) -> None:
        line = self._incoming.readline()
        self.request = json.loads(line) if line else None
        if self.request is None:
            self.finish()
        elif "memory" in self.request:
            self.memory = self.request["memory"]
            self._require_own_code(self.request["modules"])

    def go(self) -> None:
        with suppress(BrokenPipeError):  # listening shows why
            self._outgoing.write(b"\n")

    def finish(self) -> None:
        """A row that failed is a result. A run that did not finish is none."""
        self._process.wait()
        if (manifest := store.find_manifest(self._folder)) is None or not manifest.finished:
            said = self._log.read_text(errors="replace").strip()
            if "busy or unavailable" in said and self.memory is None and self.request is None:
                raise NoRoomForBoth("the card admits one process at a time")
            ending = said.rpartition("error: ")[2] if "\nerror: " in f"\n{said}" else said.rpartition("\n")[2]
            project, how = self._project, ending or f"Its process ended with the status {self._process.returncode}."
            raise SideError(project.age, f"The {project.age} side, {project.name}, failed: {how} (See {self._log}.)")

    def _require_own_code(self, modules: dict[str, str]) -> None:
        """A package that is installed for editing would be the same code on both sides."""
        root = self._project.root
        for name, file in modules.items():
            if not Path(file).is_relative_to(root) and any(map(Path(file).is_relative_to, self._foreign)):
                raise SideError(
                    self._project.age,
                    f"The {self._project.age} side imports {name} from {file}, which is not its own copy. Move the "
                    "package to the top of the project or into src/, or give each side a Python with its own.",
                )

    def __enter__(self) -> "_Side":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            kill_tree(self._process.pid)
        self._process.wait()
        self._incoming.close()
        self._outgoing.close()


def _conduct(sides: Sequence[_Side]) -> None:
    """Whoever is behind goes next. At the same place they go in balanced order, or both at once if nothing is timed."""
    going, ties = list(sides), 0
    while True:
        for side in going:
            side.listen()
        known = [side.memory for side in sides if side.memory]
        if len(known) == len(sides) and sum(needed for needed, _ in known) > min(free for _, free in known):
            raise NoRoomForBoth("they do not fit in memory together")
        if not (waiting := {side: side.request for side in sides if side.request}):
            return
        place = min(request["place"] for request in waiting.values())
        going = [side for side, request in waiting.items() if request["place"] == place]
        if len(going) > 1 and any(waiting[side]["alone"] for side in going):
            going, ties = [going[round_order(len(going), ties)[0]]], ties + 1
        for side in going:
            side.go()
