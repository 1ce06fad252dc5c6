"""The multi-task policy: shared layers, and per task either an output head or an embedding.

During training, the entries of `get_task_keys` belong to the current task, and `old_*` hold all earlier tasks'. Those
are padded to the length of the sequence, so that one compiled graph serves every task. In memory, there is no `old_*`.
"""

from collections.abc import Mapping, Sequence

import gymnasium
import torch
from torch import Tensor

from corl_agents.networks import Params, compute_features, init_mlp, mlp
from corl_bench import Memory, Policy, Task, UsageError
from corl_bench.utils.arrays import Array

_EMBEDDING_GAIN = 7.0
"""Multiplies the embedding, and with it the effective learning rate of the only weights that separate the tasks."""


def get_task_keys(policy: Mapping[str, object]) -> tuple[str, ...]:
    """Return the names of the parameters of `policy` that each task has its own copy of."""
    return ("embedding",) if "embedding" in policy else ("head_weight", "head_bias")


def act_with_embeddings(policy: Params, observations: Tensor, embeddings: Tensor) -> Tensor:
    """Return the actions, in [-1, 1], for standardised `observations` and one row of `embeddings` each.

    An embedding ends with one number per action, which scales that output. The rest of it is an input.
    """
    action_size, embeddings = policy["head_bias"].shape[-1], _EMBEDDING_GAIN * embeddings
    inputs = torch.cat([observations, embeddings[:, :-action_size]], dim=1)
    return torch.tanh(mlp(policy, inputs)[0] * (1 + embeddings[:, -action_size:]))


def act(policy: Params, observations: Tensor) -> Tensor:
    """Return the current task's actions, in [-1, 1], for standardised `observations`."""
    if "embedding" in policy:
        return act_with_embeddings(policy, observations, policy["embedding"].expand(len(observations), -1))
    return torch.tanh(mlp(policy, observations)[0])


def act_on_old_tasks(policy: Params, observations: Tensor, task_one_hot: Tensor) -> Tensor:
    """Return each row's action on the old task that its row of `task_one_hot` selects."""
    if "embedding" in policy:
        return act_with_embeddings(policy, observations, task_one_hot @ policy["old_embedding"])
    weight, bias = policy["old_head_weight"], policy["old_head_bias"]
    outputs = compute_features(policy, observations)[0] @ weight.flatten(0, 1).T
    outputs = outputs.view(len(observations), len(weight), -1) + bias[:, 0]
    return torch.tanh((outputs * task_one_hot[..., None]).sum(1))


def select_head(policy: Params, old_task_index: int | None = None) -> Params:
    """Return a single-task view of `policy`, for `old_task_index`, or for the current task if that is None."""
    names = () if old_task_index is None else get_task_keys(policy)
    head = {name: policy[f"old_{name}"][old_task_index][None] for name in names}
    return {name: tensor for name, tensor in policy.items() if not name.startswith("old_")} | head


def get_space_sizes(task: Task) -> tuple[int, int]:
    """Return the lengths of an observation and of an action.

    Raises:
        UsageError: if the observations are not vectors, or the actions are not bounded vectors.
    """
    observation_space, action_space = task.observation_space, task.action_space
    if not (
        isinstance(observation_space, gymnasium.spaces.Box)
        and isinstance(action_space, gymnasium.spaces.Box)
        and len(observation_space.shape) == len(action_space.shape) == 1
        and action_space.is_bounded()
    ):
        raise UsageError(
            "This agent needs vector observations and bounded continuous actions; "
            f"the task has observations of shape {observation_space.shape} and actions in {action_space}."
        )
    return observation_space.shape[0], action_space.shape[0]


def get_action_scale(task: Task) -> tuple[Array, Array]:
    """Return the centre and half-width that map the policy's [-1, 1] onto the task's action space."""
    space = task.action_space
    assert isinstance(space, gymnasium.spaces.Box)
    return (space.high + space.low) / 2, (space.high - space.low) / 2


def create_network(task: Task, hidden: Sequence[int], embedding_size: int, rng: torch.Generator) -> Params:
    """Return a new policy with `hidden` layer widths. With an `embedding_size` of 0, each task has a head."""
    observation_size, action_size = get_space_sizes(task)
    network = init_mlp((observation_size + embedding_size, *hidden, action_size), rng)
    if embedding_size:
        network["embedding"] = torch.zeros(1, embedding_size + action_size, device=rng.device)
    return network


def initialize_policy(
    stored_policy: Memory | None, task: Task, hidden: Sequence[int], rng: torch.Generator, embedding_size: int = 0
) -> Params:
    """Return the parameters to train on `task`: `stored_policy`, or else what `create_network` returns."""
    return unpack_heads(stored_policy or create_network(task, hidden, embedding_size, rng), task)


def unpack_heads(stored_policy: Memory, task: Task) -> Params:
    """Convert `stored_policy` to the training layout. The head for `task` starts as a copy of the previous task's."""
    policy = {name: torch.asarray(array, device=task.device, copy=True) for name, array in stored_policy.items()}
    for name in get_task_keys(policy):
        heads = policy[name]
        policy[name] = heads[-1:].clone()
        policy[f"old_{name}"] = heads.new_zeros(max(task.num_tasks - 1, 1), *heads.shape[1:])
        policy[f"old_{name}"][: task.index] = heads[: task.index]
    return policy


def export_policy(policy: Params, task_index: int) -> Memory:
    """Convert `policy` to the memory layout: the shared layers, and the heads of tasks 0 to `task_index`."""
    heads = {name: torch.cat([policy[f"old_{name}"][:task_index], policy[name]]) for name in get_task_keys(policy)}
    return {**select_head(policy), **heads}


def load_policy(stored_policy: Memory, task_index: int, normalizer: Memory, task: Task) -> Policy:
    """Return a function from raw observations to actions in the action space of `task`.

    Args:
        stored_policy: The output of `export_policy`.
        task_index: Selects the head or the embedding.
        normalizer: The `mean` and `std` of the observations that it was trained on.
        task: The source of the action space.
    """
    policy = {name: torch.tensor(array) for name, array in stored_policy.items()}
    policy |= {name: policy[name][task_index][None] for name in get_task_keys(policy)}
    center, half_width = get_action_scale(task)
    compute_actions = torch.inference_mode()(act)
    return lambda observations: (
        center + half_width * compute_actions(policy, standardize(observations, normalizer)).numpy()
    )


def standardize(observations: Array, normalizer: Memory) -> Tensor:
    """Return raw `observations` as a policy's input, given their `mean` and `std` in `normalizer`."""
    return torch.as_tensor((observations - normalizer["mean"]) / normalizer["std"], dtype=torch.float32)
