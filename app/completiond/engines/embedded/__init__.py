"""A small engine on torch and transformers, for laptops and CI. Only it imports torch."""
