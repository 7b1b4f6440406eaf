"""Turns the agents' reports and the meters' readings into a `Snapshot`.

- `tree_arrays` is the config's power tree, as arrays.
- The GPUs: `fleet` stores the reports, `demand` learns each GPU's peak draw, and `slopes` predicts its draw under
  another limit.
- The meters: `meter_window` stores the readings, and `meter_state` decides whether each meter is believed. Its
  evidence comes from `plateaus`, `meter_gain`, `meter_levels` and `meter_test`.
- `overhead` estimates the draw that is not a GPU, and `devices` joins that with the meters' states into one
  `DeviceReading`.
- `snapshot` adds the GPUs up by job and by rating.
"""
