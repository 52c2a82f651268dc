"""What runs before torch is imported: the settings, their spellings, and the import hook."""
