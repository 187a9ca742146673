"""The paper's methods and its baselines."""
