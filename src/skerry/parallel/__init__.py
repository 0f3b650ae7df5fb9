"""An island's ranks: their devices, their mesh, and which part of each tensor lies where."""
