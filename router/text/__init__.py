"""Between text and tokens: prompts, detokenising, replies and grammars."""
