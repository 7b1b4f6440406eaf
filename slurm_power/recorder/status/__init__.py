"""Builds the overview that `status`, `top` and `web` show."""
