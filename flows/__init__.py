"""What users ask for: stages, solvers, clusters, Prefect flows and the command line."""
