"""Which runs are reused, which share a row, and how rows are labelled."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pytest
from support import FAST_RUN_OPTIONS, Linear, make_small_sequence

from corl_bench import Result, StorageError, leaderboard, run

pytestmark = pytest.mark.slow

AGENT = """
import importlib, importlib.util, json, os, pathlib, runpy, time
import numpy as np
{header}

class Agent:
    {member}
    def learn(self, task, data, memory):
        {statement}
        return {{"action": float({action})}}

    def policy(self, task, memory):
        return lambda observations: np.full((len(observations), 6), memory["action"])
"""
MAIN = """
import json, sys, corl_bench, support
{setup}
sequence = support.make_small_sequence(tasks=1)
result = corl_bench.run(Agent(), sequence, seed=int(sys.argv[1]), out="runs", **support.FAST_RUN_OPTIONS)
print(json.dumps(result.per))
"""


class Project:
    """A user's directory, with the agent in agent.py. Each run is a new process."""

    def __init__(self, directory):
        self.directory = directory

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(textwrap.dedent(text))

    def write_agent(self, action, header="", member="", statement="", name="agent.py"):
        self.write(name, AGENT.format(action=action, header=header, member=member, statement=statement))

    def run(self, seed=0, setup="", script=None, **environment):
        """Returns the PER and the standard error output."""
        self.write("main.py", (script or "import agent; from agent import Agent") + MAIN.format(setup=setup))
        command, environment = [sys.executable, "-B", "main.py", str(seed)], {**os.environ, **environment}
        process = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout), process.stderr

    def list_rows(self):
        return sorted((row["agent"], row["seeds"]) for row in json.loads(leaderboard(self.directory / "runs", "json")))


@pytest.fixture
def project(tmp_path, sequence):
    return Project(tmp_path / "project")


LOAD_BY_PATH = (
    "spec = importlib.util.spec_from_file_location('x', 'parts/value.py'); "
    "module = importlib.util.module_from_spec(spec); spec.loader.exec_module(module)"
)


@pytest.mark.parametrize(
    ("file", "template", "agent"),
    [
        ("value.py", "V = {}", {"action": "importlib.import_module('val' + 'ue').V"}),
        ("parts/value.py", "V = {}", {"action": "module.V", "statement": LOAD_BY_PATH}),
        ("parts/value.py", "V = {}", {"action": "runpy.run_path('parts/value.py')['V']"}),
        ("value.json", "{}", {"action": "V", "header": "V = json.load(open('value.json'))"}),
        ("value.txt", "{}", {"action": "np.loadtxt(pathlib.Path(__file__).parent / 'value.txt')"}),
    ],
    ids=["import_module", "spec_from_file_location", "runpy", "read at import", "read by a library"],
)
def test_run_after_editing_a_file_that_was_read_is_a_new_row(project, file, template, agent):
    project.write_agent(**agent)
    project.write(file, template.format(0.0))
    first_per, _ = project.run()
    project.write(file, template.format(0.75))
    second_per, messages = project.run()
    assert second_per != first_per
    assert "Starting a new run" in messages
    project.write(file, template.format(0.0))
    assert (third := project.run())[0] == first_per
    assert "Reusing" in third[1]
    directories = sorted(path.name for path in project.directory.glob("runs/*/*/Agent-*"))
    assert project.list_rows() == [(name.replace("-", " #"), 1) for name in directories]


@pytest.mark.parametrize(
    "action",
    [
        "os.environ.get('MY_ACTION', 0)",
        "sum(float(value) for name, value in os.environ.items() if name.startswith('MY_'))",
    ],
)
def test_run_under_another_environment_variable_is_not_reused(project, action):
    project.write_agent(action, statement="copy = dict(os.environ)")
    first_per, _ = project.run()
    assert "Reusing" in project.run(UNRELATED="1")[1]
    assert project.run(MY_ACTION="0.75")[0] != first_per


@pytest.mark.parametrize(
    "action", ["pathlib.Path('extra/a.txt').exists()", "len([*pathlib.Path().glob('extra/*.txt')])"]
)
def test_run_after_an_expected_file_appears_is_not_reused(project, action):
    project.write_agent(action)
    first_per, _ = project.run()
    project.write("extra/a.txt", "")
    assert project.run()[0] != first_per


def test_run_after_editing_a_natively_read_file_is_not_reused(project):
    from safetensors.numpy import save_file

    project.write_agent("load_file('w.safetensors')['w'][0]", "from safetensors.numpy import load_file")
    pers = []
    for value in (0.0, 0.75):
        save_file({"w": np.array([value])}, project.directory / "w.safetensors")
        pers.append(project.run()[0])
    assert pers[0] != pers[1]


def test_run_in_a_copied_project_is_checked_against_the_copy(project, tmp_path):
    project.write_agent("(pathlib.Path(__file__).parent / 'value.txt').read_text()")
    project.write("value.txt", "0")
    first_per, _ = project.run()
    copy = Project(shutil.copytree(project.directory, tmp_path / "copy"))
    assert "Reusing" in copy.run()[1]
    copy.write("value.txt", "0.75")
    assert copy.run()[0] != first_per


def test_run_under_another_library_version_is_not_reused(project):
    def install(version):
        project.write("site-packages/tiny.py", f"V = {version}")
        project.write("site-packages/tiny-0.dist-info/METADATA", f"Name: tiny\nVersion: {version}\n")
        project.write("site-packages/tiny-0.dist-info/RECORD", "tiny.py,,\n")
        return project.run(setup="sys.path.append(sys.path[0] + '/site-packages')")

    project.write_agent("__import__('tiny').V")
    assert install(0.1)[0] != (second := install(0.7))[0]
    assert "the library tiny changed" in second[1]


def test_comments_logs_timestamps_and_unrelated_files_do_not_split_a_row(project):
    statement = "os.makedirs('logs', exist_ok=True); open('logs/a', 'a').write(str(START)); open('logs/a').read()"
    project.write("package/__init__.py", "")
    for seed, comment in enumerate(["", '"""A docstring."""  # A comment.']):
        header = f"{comment}\nSTART = time.time()\nif __name__ == '__main__':\n    print({seed})"
        project.write_agent(0, header, comment, statement, name="package/agent.py")
        project.write("package/plots.py", f"TITLE = {seed}")
        project.run(seed, script="from package.agent import Agent")
    assert project.list_rows() == [("Agent", 2)]
    assert len(list(project.directory.glob("runs/*/*/Agent-*"))) == 1
    assert "Reusing" in project.run(0, script="from package.agent import Agent")[1]


def test_a_scripts_seed_argument_and_docstrings_do_not_split_a_row_but_its_constants_do(project):
    def make_script(rate, docstring=""):
        header = f"import argparse, sys; args = argparse.Namespace(seed=int(sys.argv[1]), rate={rate}, out=time.time())"
        statement = f"{docstring}\n        np.random.seed(args.seed)"
        return AGENT.format(action="args.rate", header=header, member=docstring, statement=statement)

    project.run(0, script=make_script(0.5))
    project.run(1, script=make_script(0.5, '"""A docstring."""'))
    assert project.list_rows() == [("Agent", 2)]
    project.run(0, script=make_script(0.25))
    assert project.list_rows() == [("Agent[args.rate=0.25]", 1), ("Agent[args.rate=0.5]", 2)]


def test_a_declared_version_keeps_the_row_across_code_changes_and_shows_the_newest_run(project):
    project.write_agent(0, member="version = 1")
    project.run(0)
    project.write_agent(0.75, member="version = 1")
    newest_per, _ = project.run(0)
    with pytest.warns(UserWarning, match="seed 0.*newest"):
        (row,) = json.loads(leaderboard(project.directory / "runs", "json"))
    assert (row["agent"], row["seeds"], row["per"]) == ("Agent", 1, newest_per)
    project.write_agent(0.75, member="version = 2")
    project.run(0)
    with pytest.warns(UserWarning, match="newest"):
        assert project.list_rows() == [("Agent[version=1]", 1), ("Agent[version=2]", 1)]


OVERRIDABLE = """
import dataclasses, settings
OFFSET = 0.0
ACTIVATION = abs

@dataclasses.dataclass(frozen=True)
class Config:
    gain: float = 0.0

CONFIG = Config()

def compute_action():
    return ACTIVATION(OFFSET + CONFIG.gain + settings.BIAS + Agent.shift)
"""


@pytest.mark.parametrize(
    ("setup", "label"),
    [
        ("agent.OFFSET = 0.75", "Agent[OFFSET=0.75]"),
        ("Agent.shift = 0.75", "Agent[shift=0.75]"),
        ("agent.CONFIG = agent.Config(0.75)", "Agent[gain=0.75]"),
        ("agent.settings.BIAS = 0.75", "Agent[BIAS=0.75]"),
        ("agent.ACTIVATION = lambda x: 0.75", None),
    ],
)
def test_a_value_set_before_run_reaches_the_workers_and_labels_the_row(project, sequence, setup, label):
    project.write("settings.py", "BIAS = 0.0")
    project.write_agent("compute_action()", OVERRIDABLE, "shift = 0.0")
    default_per, _ = project.run()
    expected = run(Constant(0.75), make_small_sequence(tasks=1), isolate=False, **FAST_RUN_OPTIONS).per
    assert project.run(setup=setup)[0] == expected != default_per
    assert project.list_rows()[0] == ("Agent", 1)
    assert label in (None, project.list_rows()[1][0])


@dataclass
class Constant:
    action: float

    def learn(self, task, data, memory):
        return {}

    def policy(self, task, memory):
        return lambda observations: np.full((len(observations), 6), self.action)


def test_a_module_edited_after_its_import_runs_as_the_file_is_now(project):
    project.write_agent("ACTION", "ACTION = 0.0")
    edit = "import pathlib, time; time.sleep(0.05); path = pathlib.Path('agent.py')\n"
    per, messages = project.run(setup=edit + "path.write_text(path.read_text().replace('= 0.0', '= 0.75'))")
    assert per == run(Constant(0.75), make_small_sequence(tasks=1), isolate=False, **FAST_RUN_OPTIONS).per
    assert "changed after this process imported it" in messages


def test_editing_a_module_during_a_run_stops_it(cli, small_data, tmp_path):
    statement = "pathlib.Path(edited_helper.__file__).write_text('ACTION = 0.75')"
    Project(tmp_path).write_agent("edited_helper.ACTION", "import edited_helper", "", statement, "editing.py")
    (tmp_path / "edited_helper.py").write_text("ACTION = 0.5")
    code, _, errors = cli("run", "--agent", "editing:Agent", "--sequence", "cheetah-vel")
    assert code == 1
    assert "During the run, the module edited_helper changed" in errors


@dataclass
class ReadsFile(Constant):
    path: Path

    def learn(self, task, data, memory):
        assert float(self.path.read_text()) == 0 or task.index == 0
        if task.index == 1 and "stop" in self.path.with_suffix(".flag").read_text():
            raise StorageError("stopped")
        return {}


def test_an_unfinished_run_resumes_only_with_the_same_inputs(sequence, tmp_path, capsys):
    agent, options = (
        ReadsFile(0.0, tmp_path / "value.txt"),
        {**FAST_RUN_OPTIONS, "isolate": False, "out": tmp_path / "runs"},
    )
    agent.path.write_text("0")
    agent.path.with_suffix(".flag").write_text("stop")
    with pytest.raises(StorageError, match="stopped"):
        run(agent, sequence, **options)
    agent.path.with_suffix(".flag").write_text("")
    agent.path.write_text("0.0")
    run(agent, sequence, **options)
    assert "Resuming" not in capsys.readouterr().err
    agent.path.write_text("0")
    run(agent, sequence, **options)
    assert "Resuming the run" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("result.json"))) == 2


def test_generators_are_seeded_whenever_their_library_is_imported(project):
    draws = "torch.rand(()).item() + np.random.default_rng().random() + task.observation_space.sample()[0] + NOISE"
    project.write_agent(
        f"np.tanh({draws}) / 2", "NOISE = 0.0; RNG = np.random.default_rng()", "", "import torch; NOISE = RNG.random()"
    )
    first_per, _ = project.run()
    shutil.rmtree(project.directory / "runs")
    assert project.run()[0] == first_per
    (path,) = project.directory.rglob("result.json")
    assert Result.load(path).agent.label == "Agent"


def test_annotations_may_name_what_only_a_type_checker_imports(sequence):
    if TYPE_CHECKING:
        from corl_bench import Task

    @dataclass
    class Local(Linear):
        last: Task | None = None

        def learn(self, task: Task, data, memory):
            return super().learn(task, data, memory)

    assert len(run(Local(), sequence, **FAST_RUN_OPTIONS).stages) == len(sequence)
