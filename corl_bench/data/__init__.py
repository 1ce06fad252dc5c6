"""The datasets on this machine, keyed by dataset id."""
