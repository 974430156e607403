# Both run in the project's own environment, since they import its models and their libraries.
- id: metatensor-check
  name: metatensor check
  description: Check the sizes of each [[tool.metatensor.check]] in pyproject.toml.
  entry: metatensor check --format line
  language: system
  pass_filenames: false
  types_or: [python, toml]
- id: metatensor-memory
  name: metatensor memory
  description: Size each [[tool.metatensor.memory]] in pyproject.toml against its card.
  entry: metatensor memory --format line
  language: system
  pass_filenames: false
  types_or: [python, toml]
