"""The result file: its schema, metrics, migrations and loading."""
