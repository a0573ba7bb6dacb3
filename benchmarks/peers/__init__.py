"""Other launchers, set up to be measured in the same run."""
