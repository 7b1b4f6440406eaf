"""Reports dimmerd's decisions: as `events`, for `status`, as `metrics`, and as `minutes` in the history."""
