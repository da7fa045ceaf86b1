"""Face detection, alignment, quality measurement and embedding."""
