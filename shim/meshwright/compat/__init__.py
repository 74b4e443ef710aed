"""What lets a script that was written for one GPU run unchanged: CUDA's names, files, and other libraries."""
