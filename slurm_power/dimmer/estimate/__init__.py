"""Turns the agents' reports and the meters' readings into a `Snapshot`.

`fleet` stores the reports, and `meter_readings` the readings. `overhead` estimates the draw that is not a GPU, and
`meter_gain` measures how well a meter follows its GPUs. From those, `meter_state` decides whether each meter is
believed, and makes one `DeviceReading`. `snapshot` adds the GPUs up by job and by rating.
"""
