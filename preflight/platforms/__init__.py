"""Docker launcher, and marking of bad nodes on Kubernetes and Slurm."""
