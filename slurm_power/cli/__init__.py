"""The `slurm-power` command. These modules only parse arguments and print; the work is done in the other packages.

`main` lists the commands, imports the one that was asked for, and turns errors into messages. `options` has the options
and value types that commands share, and `output` prints tables, JSON and progress. `manuals` makes the man pages and
completion scripts. Every other module holds one command, or a few related ones.
"""
