"""The email agent's world: mailboxes, questions about them, the tools, and the judge."""
