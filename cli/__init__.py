"""The `ageline` command: argument parsing, and one handler module per subcommand or group of subcommands."""
