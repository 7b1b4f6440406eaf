"""The config file: its one strict schema, how it is read, and what follows from it.

- Reading: `location` finds the file, `text` reads it, `load` validates and reloads it, and `mistakes` words the errors.
- The schema: `schema` has `Config`, and `types` the kinds of value. The other modules each hold some of its tables.
- `job_options` declares the options that we add to sbatch, such as `--gpu-power`.
- The power tree: `power` has its tables, `tree` works out each device's ratings and the safe caps that keep them, and
  `review` finds the budgets that no cap can keep.
"""
