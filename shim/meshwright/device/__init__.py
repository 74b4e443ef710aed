"""The mesh device in Python: `torch.mesh`, the modules that ops belong to, and failures."""
