"""The SAC behaviour policies of the MuJoCo tasks, and the datasets that they generate."""
