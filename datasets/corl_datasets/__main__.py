"""`python -m corl_datasets TASK` retrains the behaviour policies of a task or a task family."""

from pathlib import Path
from typing import Annotated

import typer

from corl_bench import TaskSpec, UsageError, make_sequence
from corl_bench.cli import run_app
from corl_bench.errors import unknown_name
from corl_bench.sequences.catalog import ALE_GAME_IDS, SEQUENCE_DEFINITIONS
from corl_bench.utils.progress import show_progress
from corl_datasets.atari.checkpoint_selection import export_best_teacher
from corl_datasets.atari.teacher import load_weights
from corl_datasets.atari.training import DqnTrainer
from corl_datasets.cards import Card
from corl_datasets.mujoco.checkpoint_selection import export_best_checkpoints
from corl_datasets.mujoco.families import TASK_FAMILIES, EnvKwargs
from corl_datasets.mujoco.family_export import export_family_policy
from corl_datasets.mujoco.training import MAX_UPDATES, SacTrainer
from corl_datasets.reference_policies import count_actions
from corl_datasets.threads import limit_to_one_thread

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def retrain_policies(
    task: Annotated[str, typer.Argument(help="Task name, such as ant-dir-0 or pong, or a family, such as ant-dir.")],
    out: Annotated[Path, typer.Option(help="Output directory. Interrupted training resumes.")] = Path("training"),
    seed: Annotated[int, typer.Option(min=0, help="Training seed.")] = 0,
    steps: Annotated[
        int | None,
        typer.Option(min=10_000, help="Maximum SAC updates (200,000 per task), or DQN steps (1,000,000)."),
    ] = None,
    start: Annotated[Path | None, typer.Option(help="Atari only: teacher weights to initialise from.")] = None,
) -> None:
    """Train SAC or DQN on a task, select its behaviour policies, and evaluate their returns."""
    sequence_names = [name for name, definition in SEQUENCE_DEFINITIONS.items() if definition.track == "paper"]
    tasks = {spec.name: spec for name in sequence_names for spec in make_sequence(name)}
    families = {family.name: family for family in TASK_FAMILIES.values() if "name" in vars(family)}
    if task not in tasks and task not in families:
        raise unknown_name("task", task, [*tasks, *families])
    if start is not None and task not in ALE_GAME_IDS:
        raise UsageError(f"--start applies only to Atari games, and {task} is a MuJoCo task.")
    with limit_to_one_thread():
        if task in ALE_GAME_IDS:
            card = _train_dqn(tasks[task], out, seed, steps or 1_000_000, start)
        elif task in families:
            trainer = _train_sac(task, families[task].env_id, None, out, seed, steps or families[task].update_count)
            card = export_family_policy(task, trainer, out / "policies")
        else:
            trainer = _train_sac(task, *tasks[task].env_definition, out, seed, steps or MAX_UPDATES)
            card = export_best_checkpoints(tasks[task], trainer, out / "policies" / task)
    print(f"{out / 'policies' / task}:", ", ".join(f"{name} {stats.mean:.1f}" for name, stats in card.returns.items()))


def _train_sac(
    name: str, env_id: str, env_kwargs: EnvKwargs | None, output_directory: Path, seed: int, max_updates: int
) -> SacTrainer:
    trainer = SacTrainer(env_id, env_kwargs, output_directory / name, seed)
    with show_progress(f"Training SAC on {name}") as bar:
        trainer.train(max_updates, lambda update_count: bar.update(update_count, max_updates))
    return trainer


def _train_dqn(task: TaskSpec, output_directory: Path, seed: int, min_steps: int, weights_path: Path | None) -> Card:
    initial_weights = None if weights_path is None else load_weights(weights_path, count_actions(task))
    trainer = DqnTrainer(ALE_GAME_IDS[task.name], output_directory / task.name, seed, initial_weights)
    with show_progress(f"Training DQN on {task.name}") as bar:
        trainer.train(min_steps, lambda step_count: bar.update(step_count, min_steps))
    return export_best_teacher(task, trainer, output_directory / "policies" / task.name)


if __name__ == "__main__":
    run_app(app)
