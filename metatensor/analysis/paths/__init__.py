"""The paths through a function: tracing them, what each requires, and finding sizes that take the others."""
