"""Self-play's world: graphs, questions about them, and the swarm that plays."""
