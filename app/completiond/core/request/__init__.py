"""What a request says: its fields, their spellings, and the options that shape it."""
