"""How bytes travel: to and from the store, between islands, and through a coordinator."""
