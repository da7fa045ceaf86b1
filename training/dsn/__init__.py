"""Video summarization with DR-DSN (Zhou, Qiao and Xiang, AAAI 2018), and two variants of it."""
