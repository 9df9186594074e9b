"""The load tester's subcommands: options in, a study's answer out."""
