"""From rows to conversations: finds the prompt and the answers in each shape of row."""
