"""Reads the files that users bring, however a program or a spreadsheet saved them.

`source` unpacks a file and decodes it into lines. `table` finds the headings, names the columns by a `ColumnMap`, and
divides the lines into cells. `values` reads cells as numbers with units, durations and instants, with `dates` for the
calendar. `skipped` counts the rows that are left out. On these stand `jobs` (job histories), `series` (watts against
time), and the readers of curves, panel schedules and fault lists in other packages. `saved_log` reads kernel logs.
"""
