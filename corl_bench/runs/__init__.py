"""One run of an agent on a sequence: its identity, its jobs and its directory."""
