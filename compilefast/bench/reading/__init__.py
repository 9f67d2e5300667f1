"""Tables, plots and verdicts from result files. Nothing here imports torch."""
