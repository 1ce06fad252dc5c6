"""Everything that an agent sees: its task, dataset, memory and budget."""
