"""Power series: CSV files of watts against time, by node or by device."""
