"""The `qruntime` command. Each subcommand is a module with `add_arguments`, `run` and `show`."""
