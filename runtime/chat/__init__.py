"""Between text and tokens: chat templates, masks, replies and tool calls."""
