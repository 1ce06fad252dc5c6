"""Many runs from one file, on this machine's cores or on any executor."""
