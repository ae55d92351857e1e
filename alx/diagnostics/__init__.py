"""What happened in a run: metrics, reports, plots, and the best feasible model."""
