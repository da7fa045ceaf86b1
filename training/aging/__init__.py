"""Face aging in video by neighbor selection (Duong et al., CVPR 2019), and a fast network distilled from it."""
