"""One module for each subcommand that prints results. `cli.main` imports them lazily."""
