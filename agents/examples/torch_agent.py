import numpy as np
import torch
from torch import nn

from corl_bench import ReplayBuffer


class Cloner:
    """Behaviour cloning with replay. One network serves every task, and is told which."""

    def network(self, task, memory):
        inputs, outputs = task.observation_space.shape[0] + task.num_tasks, task.action_space.shape[0]
        net = nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))
        if memory:
            net.load_state_dict({name: torch.tensor(array) for name, array in memory["net"].items()})
        tags = np.eye(task.num_tasks, dtype=np.float32)
        return net, lambda states, tasks: net(torch.tensor(np.hstack([states, tags[tasks]]))).tanh()

    def learn(self, task, data, memory):
        (net, act), rng = self.network(task, memory), np.random.default_rng(task.seed)
        buffer = ReplayBuffer.from_memory(memory.get("replay"), task.budget_bytes - 100_000)
        optimizer = torch.optim.Adam(net.parameters(), 1e-3)
        for step in range(1, task.steps + 1):
            new = data.sample(128, rng)
            loss = (act(new.observations, [task.index] * 128) - torch.tensor(new.actions)).square().mean()
            if len(buffer):
                old = buffer.sample(128, rng)
                loss += (act(old["states"], old["task"]) - torch.tensor(old["actions"])).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            task.report(step)
        buffer.add_reservoir(task.index, {"states": data.observations, "actions": data.actions}, rng)
        return {"net": net.state_dict(), "replay": buffer.to_memory()}

    def policy(self, task, memory):
        _, act = self.network(task, memory)
        return lambda observations: act(observations, [task.index] * len(observations))
