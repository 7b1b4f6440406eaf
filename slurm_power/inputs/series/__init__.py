"""Power series: CSV files of watts against time.

`labels` works out what a heading or a cell names (a node, a device, or a part of one such as a GPU or a phase), and so
gives each column its role. `read` reads the samples, and `sources` sorts them into series that can be added up,
refusing rows that it cannot tell apart. `series` holds the result, and resamples it on a time grid.
"""
