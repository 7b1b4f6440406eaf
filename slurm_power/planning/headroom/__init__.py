"""Headroom under each device of the power tree, and rack moves that would free more.

`from_history` or `from_series` gives each rating's draw minute by minute. `devices` works out every device's headroom
and stranded power, and `moves` chooses racks to feed from elsewhere. `report` puts it together.
"""
