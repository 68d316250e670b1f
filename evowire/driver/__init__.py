"""Planning a run from its settings and data, and executing the plan."""
