"""The three samplers, the playing of episodes against one, and the feed of groups."""
