"""Age estimation by truncated label distributions (Zhang, Zhang and Geng, 2021), with DLDL-v2's expectation term."""
