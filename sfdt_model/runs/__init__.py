"""What a training run leaves in its folder, and loading it again."""
