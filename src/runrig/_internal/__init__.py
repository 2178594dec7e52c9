"""Everything that is private. docs/architecture.md is the map."""
