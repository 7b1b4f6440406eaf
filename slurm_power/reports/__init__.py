"""The energy and reliability reports.

A source is read into the report's input types: the recorder's `history`, Slurm's `accounting`, or a fault trace.
`reliability` turns those into the report's JSON, with `failure_statistics`; `energy` does so from the history alone.
Each report then gets a `layout` of sentences, tables and charts, which the command prints or `page` renders as HTML.
"""
