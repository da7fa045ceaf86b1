"""Deep cross-population age estimation (Li et al., CVPR 2018)."""
