"""The config file: its one strict schema, how it is read, and what follows from it.

- Reading: `location` finds the file, `text` and `include` read it, and `load` validates it. `mistakes` words the
  errors, and `watch` reloads it for a daemon.
- The schema: `schema` has `Config`, and `types` the kinds of value. The other modules each hold some of its tables.
- The power tree: `power` has its tables, `tree` works out each device's ratings, and `safe_caps` the caps that keep
  them. `review` finds the budgets that no cap can keep.
"""
