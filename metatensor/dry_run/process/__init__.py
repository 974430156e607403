"""The processes of a dry run: the command launches a supervisor, which forks the script's worker."""
