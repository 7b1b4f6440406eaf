"""Installs slurm-power on a host or in an image, checks the installation, and removes it.

`site` reads the running Slurm's settings, and `layout` says where our files go. `install` then plans each file that the
host's roles need, and writes those that differ: the config (`config_source`), what Slurm runs (`hooks`, `lua`), the
units (`systemd`) and, for an image, a Python environment (`bundle`). `files` renders, compiles and writes them.
`slurm_files` finds the lines that the admin must still add to Slurm's own files. `doctor` checks the result, and
`uninstall` undoes it. `reference` generates the config's documentation.
"""
