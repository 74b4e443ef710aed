"""`data.on_nodes`: a DataLoader's workers on the nodes."""
