"""The categories that a fitted model stores, and the conversion of its trees to new category codes."""
