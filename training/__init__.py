"""The trained methods, one per subpackage, and the training and evaluation code that they share."""
