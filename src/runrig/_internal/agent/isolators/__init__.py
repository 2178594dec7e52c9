"""What stands between a launch and its process: limits, images, volumes, networks and GPUs."""
