"""Between islands: what is agreed, what is sent, and how it lands. docs/architecture.md has the map."""
