"""The commands. Each command's module defines `configure_parser` and `execute_command`."""
