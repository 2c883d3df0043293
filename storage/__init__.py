"""What is on disk: sources, datasets, models, checkpoints and tables. Internal."""
