"""The declaration and settings of each trained method."""
