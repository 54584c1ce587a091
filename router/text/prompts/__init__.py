"""From a conversation to the prompt that its model was trained on."""
