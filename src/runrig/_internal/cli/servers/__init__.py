"""The commands that run servers. `startup` turns their flags into a configuration."""
